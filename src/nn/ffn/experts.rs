//! A sparse mixture of experts, with one more that all tokens share.

use super::{Mlp, Router, router::as_indices};
use crate::{
    Precision,
    exec::{Exec, FLOPS_PER_VALUE, Scratch},
    nn::{Linear, Pointwise, Target, elementwise::add_scaled, project::project_each, work},
};

/// `Σ weight(e) · experts[e](x) + sigmoid(shared_gate(x)) · shared(x)`, over the experts that the router picks.
#[derive(Clone, Debug)]
pub(crate) struct Experts {
    pub router: Router,
    pub experts: Vec<Mlp>,
    /// If the experts are narrower than the model: the projections before them, and after their sum.
    pub latent: Option<[Linear; 2]>,
    pub shared: Mlp,
    /// Without it, the shared expert has a weight of 1.
    pub shared_gate: Option<Linear>,
}

impl Experts {
    pub fn flops_per_token(&self) -> usize {
        let around = [&self.router.gate].into_iter().chain(&self.shared_gate).chain(self.latent.iter().flatten());
        let experts = self.router.top_k * self.experts[0].flops_per_token() + self.shared.flops_per_token();
        around.map(Linear::flops_per_row).sum::<usize>() + experts
    }

    pub fn scratch_per_token(&self) -> usize {
        (self.router.top_k + 2) * self.router.gate.inputs() + self.experts.len() + self.shared.down().inputs()
    }

    /// `y += self(x)`.
    pub(super) fn add_to(&self, exec: Exec, x: &[f32], y: &mut [f32]) {
        // Rounding could tip the choice of experts.
        let exact = Exec { precision: Precision::Exact, ..exec };
        let [logits, mut shared_gate] = project_each(exact, x, [Some(&self.router.gate), self.shared_gate.as_ref()]);
        let routes = self.router.route(exec, logits);

        if let Some([down, up]) = &self.latent {
            let narrow = down.apply(exec, x);
            let mut sum = Scratch::new(narrow.len());
            sum.fill(0.0);
            self.add_experts(exec, &narrow, &routes, &mut sum);
            up.write(exec, &sum, Target::Add(y));
        } else {
            self.add_experts(exec, x, &routes, y);
        }

        if self.shared_gate.is_none() {
            return self.shared.forward(exec, x, Target::Add(y));
        }
        let (width, mut shared) = (self.router.gate.inputs(), Scratch::new(x.len()));
        self.shared.forward(exec, x, Target::Overwrite(&mut shared));
        Pointwise::SIGMOID.apply(exec, &mut shared_gate);
        exec.map_rows(y, width, |tokens, y| {
            tokens
                .zip(y.chunks_mut(width))
                .for_each(|(token, y)| add_scaled(y, shared_gate[token], &shared[token * width..]));
        });
    }

    /// Adds each token's weighted experts to its row of `y`.
    fn add_experts(&self, exec: Exec, x: &[f32], routes: &[f32], y: &mut [f32]) {
        let (width, top_k) = (self.experts[0].down().outputs(), self.router.top_k);
        // Choice `top_k × token + rank` has an expert, and a row among the results.
        let (mut chosen, mut rows) = (Scratch::new(routes.len() / 2), Scratch::new(routes.len() / 2));
        chosen
            .chunks_mut(top_k)
            .zip(routes.chunks(2 * top_k))
            .for_each(|(chosen, route)| chosen.copy_from_slice(&route[..top_k]));
        let rows = as_indices(&mut rows);
        let results = self.run_experts(exec, x, as_indices(&mut chosen), rows);
        exec.slice_blocks(y, width, (top_k + 1) * width * FLOPS_PER_VALUE, |_, tokens, y| {
            for (token, y) in tokens.zip(y.chunks_mut(width)) {
                let weights = &routes[(2 * token + 1) * top_k..][..top_k];
                for (&weight, &row) in weights.iter().zip(&rows[token * top_k..]) {
                    add_scaled(y, weight, &results[row as usize * width..]);
                }
            }
        });
    }

    /// The result of each choice, in the row that it writes to `rows`. An expert's tokens go through it together, so
    /// that its weights are read once.
    fn run_experts(&self, exec: Exec, x: &[f32], chosen: &[u32], rows: &mut [u32]) -> Scratch {
        let (width, mut order) = (self.experts[0].down().outputs(), Scratch::new(chosen.len()));
        let order = as_indices(&mut order);
        order.iter_mut().zip(0..).for_each(|(slot, choice)| *slot = choice);
        order.sort_unstable_by_key(|&choice| (chosen[choice as usize], choice));
        order.iter().zip(0..).for_each(|(&choice, row)| rows[choice as usize] = row);

        let groups = || order.chunk_by(|&a, &b| chosen[a as usize] == chosen[b as usize]);
        let flops = groups().map(|group| work(group.len(), self.experts[0].flops_per_token())).sum();
        let workers = exec.threads_for(flops).min(groups().count());
        let mut results = Scratch::new(chosen.len() * width);
        let mut rest = &mut results[..];
        let tasks = groups().map_while(|group| Some((group, rest.split_off_mut(..group.len() * width)?)));
        exec.share(workers, tasks, |exec, (group, y)| {
            let mut gathered = Scratch::new(y.len());
            for (row, &choice) in gathered.chunks_mut(width).zip(group) {
                row.copy_from_slice(&x[choice as usize / self.router.top_k * width..][..width]);
            }
            self.experts[chosen[group[0] as usize] as usize].forward(exec, &gathered, Target::Overwrite(y));
        });
        results
    }
}

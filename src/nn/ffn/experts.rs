//! A sparse mixture of experts, perhaps with one more that all tokens share.

use super::{Mlp, Router, router::Routes};
use crate::{
    Precision,
    exec::{Exec, Scratch},
    nn::{
        Activations, Input, Linear, Pointwise, Residual, Target,
        elementwise::add_scaled,
        project::{Projection, project_each},
        work,
    },
};

/// `Σ weight(e) · experts[e](x) + sigmoid(shared_gate(x)) · shared(x)`, over the experts that the router picks.
#[derive(Clone, Debug)]
pub(crate) struct Experts {
    pub router: Router,
    pub experts: Vec<Mlp>,
    /// If the experts are narrower than the model: the projections before them, and after their sum.
    pub latent: Option<[Linear; 2]>,
    pub shared: Option<Mlp>,
    /// Without it, the shared expert has a weight of 1.
    pub shared_gate: Option<Linear>,
}

impl Experts {
    /// Without a shared expert.
    pub fn unshared(router: Router, experts: Vec<Mlp>) -> Self {
        Self { router, experts, latent: None, shared: None, shared_gate: None }
    }

    pub fn flops_per_token(&self) -> usize {
        let around = [&self.router.gate].into_iter().chain(&self.shared_gate).chain(self.latent.iter().flatten());
        let experts = self.router.top_k * self.experts[0].flops_per_token()
            + self.shared.as_ref().map_or(0, Mlp::flops_per_token);
        around.map(Linear::flops_per_row).sum::<usize>() + experts
    }

    pub fn scratch_per_token(&self) -> usize {
        let hidden = self.shared.as_ref().unwrap_or(&self.experts[0]).down().inputs();
        (self.router.top_k + 2) * self.router.gate.inputs() + self.experts.len() + hidden
    }

    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>) {
        // Rounded once, for every expert that reads it.
        let (width, rounding) = (self.router.gate.inputs(), self.experts[0].up().rounding(exec));
        let x = residual.input().prepare(exec, width, rounding);
        let y = residual.output().into_sum();

        // Rounding could tip the choice of experts.
        let gates = [
            Some(self.router.scores()),
            self.shared_gate.as_ref().map(|gate| Projection::Through(gate, Pointwise::SIGMOID)),
        ];
        let [scores, shared_gate] = project_each(exec.with_precision(Precision::Exact), (&x).into(), gates);
        let routes = self.router.route(exec, &scores);

        if let Some([down, up]) = &self.latent {
            let narrow = Input::from(&down.apply(exec, &x)).prepare(exec, down.outputs(), rounding);
            let mut sum = Scratch::new(narrow.len());
            sum.fill(0.0);
            self.add_experts(exec, &narrow, &routes, &mut sum);
            up.write(exec, &sum, Target::Add(y));
        } else {
            self.add_experts(exec, &x, &routes, y);
        }

        let Some(shared_expert) = &self.shared else { return };
        if self.shared_gate.is_none() {
            return shared_expert.forward(exec, (&x).into(), Target::Add(y));
        }
        let mut shared = Scratch::new(x.len());
        shared_expert.forward(exec, (&x).into(), Target::Overwrite(&mut shared));
        exec.map_rows(y, width, |tokens, y| {
            tokens
                .zip(y.chunks_mut(width))
                .for_each(|(token, y)| add_scaled(y, shared_gate[token], &shared[token * width..]));
        });
    }

    /// Adds each token's weighted experts to its row of `y`.
    fn add_experts(&self, exec: Exec, x: &Activations, routes: &Routes, y: &mut [f32]) {
        let (width, top_k) = (self.experts[0].down().outputs(), self.router.top_k);
        let mut rows = Scratch::words(routes.experts.len());
        let results = self.run_experts(exec, x, &routes.experts, &mut rows);
        let cut = |y, tokens: usize| <[f32]>::split_at_mut(y, tokens * width);
        exec.map_rows_of(y.len() / width, (top_k + 1) * width, y, cut, |tokens, y| {
            for (token, y) in tokens.zip(y.chunks_mut(width)) {
                for choice in token * top_k..(token + 1) * top_k {
                    add_scaled(y, routes.weights[choice], &results[rows[choice] as usize * width..]);
                }
            }
        });
    }

    /// The result of each choice, in the row that it writes to `rows`. An expert's tokens go through it together, so
    /// that its weights are read once.
    fn run_experts(&self, exec: Exec, x: &Activations, chosen: &[u32], rows: &mut [u32]) -> Scratch {
        let (width, mut order) = (self.experts[0].down().outputs(), Scratch::words(chosen.len()));
        order.iter_mut().zip(0..).for_each(|(slot, choice)| *slot = choice);
        order.sort_unstable_by_key(|&choice| (chosen[choice as usize], choice));
        order.iter().zip(0..).for_each(|(&choice, row)| rows[choice as usize] = row);

        let groups = || order.chunk_by(|&a, &b| chosen[a as usize] == chosen[b as usize]);
        groups().for_each(|group| self.experts[chosen[group[0] as usize] as usize].read_ahead());
        let flops = groups().map(|group| work(group.len(), self.experts[0].flops_per_token())).sum();
        let mut results = Scratch::new(chosen.len() * width);
        let mut rest = &mut results[..];
        let tasks = groups().map_while(|group| Some((group, rest.split_off_mut(..group.len() * width)?)));
        exec.for_work(flops).for_each(tasks, |exec, (group, y)| {
            let expert = &self.experts[chosen[group[0] as usize] as usize];
            let tokens = group.iter().map(|&choice| choice as usize / self.router.top_k);
            let x = x.gather(tokens, expert.widening().linears().map(|linear| linear.rounding(exec)));
            expert.forward(exec, (&x).into(), Target::Overwrite(y));
        });
        results
    }
}

//! A sparse mixture of experts, with one more that all tokens share.

use super::Mlp;
use crate::{
    Precision,
    exec::{Exec, FLOPS_PER_VALUE, Scratch},
    nn::{Linear, Pointwise, Target, project::project_each, work},
};

/// `Σ p(e) · experts[e](x) + sigmoid(shared_gate(x)) · shared(x)`, over the `top_k` experts with the highest
/// `p = softmax(router(x))`.
#[derive(Clone, Debug)]
pub(crate) struct Experts {
    pub router: Linear,
    pub experts: Vec<Mlp>,
    pub top_k: usize,
    /// Whether the chosen experts' probabilities are scaled to sum to 1.
    pub renormalize: bool,
    pub shared: Mlp,
    pub shared_gate: Linear,
}

impl Experts {
    pub fn flops_per_token(&self) -> usize {
        let routing = self.router.flops_per_row() + self.shared_gate.flops_per_row();
        routing + self.top_k * self.experts[0].flops_per_token() + self.shared.flops_per_token()
    }

    pub fn scratch_per_token(&self) -> usize {
        (self.top_k + 2) * self.router.inputs() + self.experts.len() + self.shared.down().inputs()
    }

    /// `y += self(x)`.
    pub(super) fn add_to(&self, exec: Exec, x: &[f32], y: &mut [f32]) {
        let width = self.router.inputs();
        // Rounding could tip the choice of experts.
        let exact = Exec { precision: Precision::Exact, ..exec };
        let [logits, mut shared_gate] = project_each(exact, x, [Some(&self.router), Some(&self.shared_gate)]);
        Pointwise::SIGMOID.apply(exec, &mut shared_gate);

        // Choice `top_k × token + rank` has an expert, and a row among the results.
        let (mut chosen, mut rows) = (self.route(exec, &logits), Scratch::new(x.len() / width * self.top_k));
        let (chosen, rows) = (as_indices(&mut chosen), as_indices(&mut rows));
        let results = self.run_experts(exec, x, chosen, rows);
        let mut shared = Scratch::new(x.len());
        self.shared.forward(exec, x, Target::Overwrite(&mut shared));

        exec.slice_blocks(y, width, (self.top_k + 2) * width * FLOPS_PER_VALUE, |exec, tokens, y| {
            for (token, y) in tokens.zip(y.chunks_mut(width)) {
                let logits = &logits[token * self.experts.len()..][..self.experts.len()];
                let own = token * self.top_k..(token + 1) * self.top_k;
                let weight = |expert: u32| (logits[expert as usize] - logits[chosen[own.start] as usize]).exp();
                let total: f32 = match self.renormalize {
                    true => chosen[own.clone()].iter().copied().map(weight).sum(),
                    false => (exec.kernels.log_sum_exp(logits) - logits[chosen[own.start] as usize]).exp(),
                };
                let terms = own
                    .clone()
                    .map(|choice| (weight(chosen[choice]) / total, &results[rows[choice] as usize * width..]));
                for (factor, term) in terms.chain([(shared_gate[token], &shared[token * width..])]) {
                    y.iter_mut().zip(term).for_each(|(y, term)| *y += factor * term);
                }
            }
        });
    }

    /// Each token's `top_k` experts, best first.
    fn route(&self, exec: Exec, logits: &[f32]) -> Scratch {
        let experts = self.experts.len();
        let mut chosen = Scratch::new(logits.len() / experts * self.top_k);
        exec.slice_blocks(&mut chosen, self.top_k, 4 * experts * FLOPS_PER_VALUE, |_, tokens, chosen| {
            for (token, best) in tokens.zip(chosen.chunks_mut(self.top_k)) {
                keep_best(&logits[token * experts..][..experts], as_indices(best));
            }
        });
        chosen
    }

    /// The result of each choice, in the row that it writes to `rows`. An expert's tokens go through it together, so
    /// that its weights are read once.
    fn run_experts(&self, exec: Exec, x: &[f32], chosen: &[u32], rows: &mut [u32]) -> Scratch {
        let (width, mut order) = (self.router.inputs(), Scratch::new(chosen.len()));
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
                row.copy_from_slice(&x[choice as usize / self.top_k * width..][..width]);
            }
            self.experts[chosen[group[0] as usize] as usize].forward(exec, &gathered, Target::Overwrite(y));
        });
        results
    }
}

/// Lets indices live in scratch memory.
fn as_indices(scratch: &mut [f32]) -> &mut [u32] {
    bytemuck::cast_slice_mut(scratch)
}

/// Fills `best` with the indices of the highest logits, in falling order. Of equals, the first wins.
fn keep_best(logits: &[f32], best: &mut [u32]) {
    for (expert, &logit) in logits.iter().enumerate() {
        let filled = expert.min(best.len());
        if filled < best.len() || logit > logits[best[filled - 1] as usize] {
            let rank = best[..filled].iter().take_while(|&&other| logits[other as usize] >= logit).count();
            best[rank..].rotate_right(1);
            best[rank] = expert as u32;
        }
    }
}

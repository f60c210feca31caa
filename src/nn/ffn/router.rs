//! Picks each token's experts, and weighs them.

use crate::{
    exec::{Exec, Scratch},
    nn::{Linear, Pointwise, project::Projection},
};

#[derive(Clone, Debug)]
pub(crate) struct Router {
    /// Gives a logit for each expert.
    pub gate: Linear,
    pub top_k: usize,
    pub scoring: Scoring,
    /// Whether the chosen experts' weights are scaled to sum to 1.
    pub renormalize: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Scoring {
    /// The weights are `softmax(logits)`, and the highest are chosen.
    Softmax,
    /// The weights are `scale · sigmoid(logits)`. The highest `sigmoid(logits) + bias` are chosen, from the `top_groups`
    /// of `groups` whose two best experts sum highest. Renormalising adds `eps` to the sum.
    Sigmoid { bias: Vec<f32>, groups: usize, top_groups: usize, scale: f32, eps: f32 },
}

/// Each token's `top_k` experts and their weights. Choice number `top_k × token + rank` has one of each.
pub(super) struct Routes {
    pub experts: Scratch<u32>,
    pub weights: Scratch,
}

impl Router {
    /// What gives the scores that [`route`](Self::route) takes.
    pub(super) fn scores(&self) -> Projection<'_> {
        let is_sigmoid = matches!(self.scoring, Scoring::Sigmoid { .. });
        Projection::Through(&self.gate, if is_sigmoid { Pointwise::SIGMOID } else { Pointwise::IDENTITY })
    }

    pub(super) fn route(&self, exec: Exec, scores: &[f32]) -> Routes {
        let (experts, top_k) = (self.gate.outputs(), self.top_k);
        let tokens = scores.len() / experts;
        let mut routes = Routes { experts: Scratch::words(tokens * top_k), weights: Scratch::new(tokens * top_k) };
        let cut = |(chosen, weights), tokens: usize| {
            let (chosen, weights) =
                (<[u32]>::split_at_mut(chosen, tokens * top_k), <[f32]>::split_at_mut(weights, tokens * top_k));
            ((chosen.0, weights.0), (chosen.1, weights.1))
        };
        let all = (&mut routes.experts[..], &mut routes.weights[..]);
        exec.map_rows_of(tokens, 4 * experts, all, cut, |tokens, (chosen, weights)| {
            for (token, (chosen, weights)) in tokens.zip(chosen.chunks_mut(top_k).zip(weights.chunks_mut(top_k))) {
                self.route_token(exec, &scores[token * experts..][..experts], chosen, weights);
            }
        });
        routes
    }

    /// Any sigmoid has been applied to `scores`.
    fn route_token(&self, exec: Exec, scores: &[f32], chosen: &mut [u32], weights: &mut [f32]) {
        let (total, scale) = match &self.scoring {
            Scoring::Softmax => {
                keep_best(scores, chosen);
                let best = scores[chosen[0] as usize];
                weights
                    .iter_mut()
                    .zip(chosen)
                    .for_each(|(weight, expert)| *weight = (scores[*expert as usize] - best).exp());
                (
                    if self.renormalize {
                        weights.iter().sum()
                    } else {
                        (exec.kernels.log_sum_exp(scores) - best).exp()
                    },
                    1.0,
                )
            }
            Scoring::Sigmoid { bias, groups, top_groups, scale, eps } => {
                let mut ranks = Scratch::copy_of(scores);
                ranks.iter_mut().zip(bias).for_each(|(rank, bias)| *rank += bias);
                if top_groups < groups {
                    keep_best_groups(&mut ranks, *groups, *top_groups);
                }
                keep_best(&ranks, chosen);
                weights.iter_mut().zip(chosen).for_each(|(weight, expert)| *weight = scores[*expert as usize]);
                (if self.renormalize { weights.iter().sum::<f32>() + eps } else { 1.0 }, *scale)
            }
        };
        weights.iter_mut().for_each(|weight| *weight = *weight / total * scale);
    }
}

/// Fills `best` with the indices of the highest scores, in falling order. Of equals, the first wins.
fn keep_best(scores: &[f32], best: &mut [u32]) {
    for (expert, &score) in scores.iter().enumerate() {
        let filled = expert.min(best.len());
        if filled < best.len() || score > scores[best[filled - 1] as usize] {
            let rank = best[..filled].iter().take_while(|&&other| scores[other as usize] >= score).count();
            best[rank..].rotate_right(1);
            best[rank] = expert as u32;
        }
    }
}

/// Rules out the experts of all but the `kept` best groups. A group has at least two.
fn keep_best_groups(scores: &mut [f32], groups: usize, kept: usize) {
    let (size, mut sums, mut best) = (scores.len() / groups, Scratch::new(groups), Scratch::words(kept));
    for (sum, group) in sums.iter_mut().zip(scores.chunks(size)) {
        let mut pair = [0; 2];
        keep_best(group, &mut pair);
        *sum = group[pair[0] as usize] + group[pair[1] as usize];
    }
    keep_best(&sums, &mut best);
    let others = scores.chunks_mut(size).zip(0..).filter(|(_, group)| !best.contains(group));
    others.for_each(|(scores, _)| scores.fill(f32::NEG_INFINITY));
}

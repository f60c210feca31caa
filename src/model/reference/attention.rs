//! The reference's softmax attention, with its latent and sparse kinds.

use linattn_kernels::reference::{self, widen};

use super::{
    layers::{Rows, combine, linear, map_heads, norm, pointwise, rotate},
    memory::Memory,
};
use crate::{
    Linear,
    nn::{
        Pointwise,
        mixer::{Indexer, IndexerKind, LatentAttention},
    },
    ops::{SoftmaxAttention, Sparsity},
};

/// For each token, those that it sees.
pub(super) type Seen = Vec<Vec<usize>>;

impl Memory {
    /// Without `seen`, a token sees all that are cached.
    pub fn attend(&mut self, operator: SoftmaxAttention, [q, k, v]: [&Rows; 3], seen: Option<&Seen>) -> Rows {
        let (width, mut out) = (operator.head_dim, Rows::new());
        for token in 0..q.len() {
            for ((cache, k), v) in self.caches.iter_mut().zip(k[token].chunks(width)).zip(v[token].chunks(width)) {
                cache.push([k, v].concat());
                cache.drain(..cache.len().saturating_sub(operator.window.unwrap_or(usize::MAX)));
            }
            let attend = |(head, q): (usize, _)| {
                let cache: &Rows = &self.caches[head * operator.kv_heads / operator.query_heads];
                let chosen: Option<Rows> = seen.map(|seen| seen[token].iter().map(|&at| cache[at].clone()).collect());
                reference::softmax_attention(q, chosen.as_ref().unwrap_or(cache), f64::from(operator.scale))
            };
            out.push(q[token].chunks(width).enumerate().flat_map(attend).collect());
        }
        out
    }

    /// `seen` is what the last indexer chose.
    pub fn latent_attention(
        &mut self,
        mixer: &LatentAttention,
        x: &Rows,
        position: u64,
        seen: &mut Option<Seen>,
    ) -> Rows {
        let (direct, width) = (mixer.direct_width(), mixer.operator.head_dim);
        let q_latent = mixer.q_down.iter().fold(x.clone(), |x, (down, weights)| norm(weights, &linear(down, &x)));
        if let Some(indexer) = &mixer.indexer {
            *seen = Some(self.choose(indexer, x, &q_latent, position));
        }
        let normed = |key: &[f64]| [&key[..direct], &norm(&mixer.latent_norm, &vec![key[direct..].into()])[0]].concat();
        let mut key = map_heads(&linear(&mixer.kv_proj, x), width, normed);
        let mut q = each_head(&mixer.absorb, &linear(&mixer.q_proj, &q_latent), direct);
        if let Some(rope) = &mixer.rope {
            [q, key] = [q, key].map(|x| rotate(rope, &x, width, position));
        }
        let out = each_head(&mixer.expand, &self.attend(mixer.operator, [&q, &key, &key], seen.as_ref()), 0);
        let gated = mixer.gate_proj.iter().fold(out, |out, weights| {
            let gates = pointwise(Pointwise::SIGMOID, &linear(weights, x));
            combine(&out, &map_heads(&gates, 1, |gate| gate.repeat(mixer.expand[0].outputs())), |out, gate| out * gate)
        });
        linear(&mixer.o_proj, &gated)
    }

    /// The index is the last of the caches.
    pub fn choose(&mut self, indexer: &Indexer, x: &Rows, q_source: &Rows, position: u64) -> Seen {
        let (Sparsity { group, top_groups, sees_tail }, width) = (indexer.sparsity, indexer.k_proj.outputs());
        let (q, k) = (linear(&indexer.q_proj, q_source), linear(&indexer.k_proj, x));
        let [q, k, gates, weights] = match &indexer.kind {
            IndexerKind::Mean { q_norm, rope } => {
                let ones = vec![vec![1.0; indexer.q_proj.outputs() / width]; x.len()];
                [rotate(rope, &norm(q_norm, &q), width, position), k.clone(), k, ones]
            }
            IndexerKind::Gated { gate_proj, weights_proj, .. } => {
                [q, norm(&indexer.k_norm, &k), linear(gate_proj, x), linear(weights_proj, x)]
            }
        };
        let index = self.caches.last_mut().expect("a layer with an indexer has an index");
        let choose = |token: usize| {
            index.push([&k[token][..], &gates[token]].concat());
            let (len, whole) = (index.len(), index.len() / group);
            if len == whole * group {
                index[len - 1] = group_key(indexer, &index[len - group..], (len - group) as u64);
            }
            let score = |key: &Vec<f64>| -> f64 {
                let products = reference::project(&key[..width], &q[token], None);
                products.iter().zip(&weights[token]).fold(0.0, |sum, (product, weight)| sum + weight * product.max(0.0))
            };
            let scores: Vec<_> = index.iter().skip(group - 1).step_by(group).map(score).collect();
            let mut order: Vec<_> = (0..whole).collect();
            order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            let chosen = order.into_iter().take(top_groups).flat_map(|chosen| chosen * group..(chosen + 1) * group);
            chosen.chain((whole * group..len).filter(|_| sees_tail)).collect()
        };
        (0..x.len()).map(choose).collect()
    }
}

/// Keeps the `kept` first columns of each head, and then has the projection of its last ones.
fn each_head(matrices: &[Linear], x: &Rows, kept: usize) -> Rows {
    let mut out = vec![Vec::new(); x.len()];
    for (head, matrix) in matrices.iter().enumerate() {
        let own: Vec<_> = x.iter().filter_map(|row| row.chunks(row.len() / matrices.len()).nth(head)).collect();
        let projected = linear(matrix, &own.iter().map(|own| own[own.len() - matrix.inputs()..].into()).collect());
        for ((out, own), projected) in out.iter_mut().zip(own).zip(projected) {
            out.extend(own[..kept].iter().chain(&projected));
        }
    }
    out
}

/// Each of `rows` is a token's key and then its gate. The first is at the position `first`.
fn group_key(indexer: &Indexer, rows: &[Vec<f64>], first: u64) -> Vec<f64> {
    let width = indexer.k_proj.outputs();
    match &indexer.kind {
        IndexerKind::Mean { rope, .. } => {
            let mean = (0..width).map(|column| rows.iter().map(|row| row[column]).sum::<f64>() / rows.len() as f64);
            rotate(rope, &norm(&indexer.k_norm, &vec![mean.collect()]), width, first).concat()
        }
        IndexerKind::Gated { slot_bias, .. } => {
            let slot_bias = widen(slot_bias);
            let pooled = |column: usize| {
                let biases = slot_bias[column..].iter().step_by(width);
                let logits: Vec<_> = rows.iter().zip(biases).map(|(row, bias)| row[width + column] + bias).collect();
                let total = reference::log_sum_exp(&logits);
                rows.iter().zip(logits).map(|(row, logit)| row[column] * (logit - total).exp()).sum()
            };
            (0..width).map(pooled).collect()
        }
    }
}

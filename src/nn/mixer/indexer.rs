//! The indexer of sparse attention: a small attention of its own, whose scores pick the groups that a token sees.

use linattn_kernels::{MatMut, MatRef};

use crate::{
    Linear, Norm,
    exec::{Exec, Scratch},
    nn::{
        Input, Rope, Sequences,
        project::{plain, project_each},
    },
    ops::{CacheLayout, IndexQueries, KvCache, Sparsity},
};

/// Its cache has a row for each token, so that it can be cut anywhere, like any other. The row of a group's last token
/// has the key of the group, and the others have what that is made from.
#[derive(Clone, Debug)]
pub(crate) struct Indexer {
    pub sparsity: Sparsity,
    pub q_proj: Linear,
    /// One head, which all the heads of q read.
    pub k_proj: Linear,
    pub k_norm: Norm,
    pub kind: IndexerKind,
}

#[derive(Clone, Debug)]
pub(crate) enum IndexerKind {
    /// Qwen's. A group's key is `rope(k_norm(mean(k)))`, at the position of its first token.
    Mean { q_norm: Norm, rope: Rope },
    /// GLM's. A group's key is `Σ softmax(gate + slot_bias) · k_norm(k)`, column by column.
    Gated {
        gate_proj: Linear,
        /// `[group, the keys' width]`.
        slot_bias: Vec<f32>,
        /// Weighs the heads.
        weights_proj: Linear,
    },
}

impl Indexer {
    /// Any gate is cached as the value.
    pub fn cache_layout(&self) -> CacheLayout {
        let keys_only = matches!(self.kind, IndexerKind::Mean { .. });
        CacheLayout { heads: 1, head_dim: self.k_proj.outputs(), keys_only, window: None }
    }

    /// Those that read the layer's input: k, the gate and the weights of the heads.
    fn inputs(&self) -> [Option<&Linear>; 3] {
        match &self.kind {
            IndexerKind::Mean { .. } => [Some(&self.k_proj), None, None],
            IndexerKind::Gated { gate_proj, weights_proj, .. } => [&self.k_proj, gate_proj, weights_proj].map(Some),
        }
    }

    pub(super) fn flops_per_token(&self) -> usize {
        self.inputs().into_iter().flatten().chain([&self.q_proj]).map(Linear::flops_per_row).sum()
    }

    /// Leaves the choice of each token of `x` in `sequences`. The queries are projected from `q_source`.
    pub(super) fn forward(&self, exec: Exec, x: Input<'_>, q_source: Input<'_>, sequences: &mut Sequences) {
        let (width, mut q) = (self.k_proj.outputs(), self.q_proj.apply(exec, q_source));
        let [mut k, gate, weights] = project_each(exec, x, self.inputs().map(plain));
        match &self.kind {
            IndexerKind::Mean { q_norm, rope } => {
                q_norm.apply_in_place(exec, &mut q);
                rope.apply(exec, sequences, width, [&mut q, &mut []]);
            }
            IndexerKind::Gated { .. } => self.k_norm.apply_in_place(exec, &mut k),
        }

        let (q_width, values) = (self.q_proj.outputs(), if gate.is_empty() { &k } else { &gate });
        sequences.select(exec, self.sparsity, &|exec, mut sequence, groups| {
            let mut fresh = None;
            let index = match sequence.state.take() {
                Some(state) => &mut state.caches_mut()[1],
                None => fresh.insert(self.cache_layout().new_cache(exec.precision)),
            };
            let (position, rows) = (sequence.position, [&k, values].map(|all| sequence.of(all, width)));
            self.extend(exec, index, position, rows.map(|rows| MatRef::new(rows, width)));

            let heads = q_width / width;
            let head_weights = (!weights.is_empty()).then(|| MatRef::new(sequence.of(&weights, heads), heads));
            let queries = IndexQueries { q: MatRef::new(sequence.of(&q, q_width), q_width), head_weights, position };
            self.sparsity.select(exec, queries, index, groups);
        });
    }

    /// Adds tokens to the index. A group's key is made from its rows as the cache has rounded them, so that it does not
    /// depend on which of them came in the same call.
    fn extend(&self, exec: Exec, index: &mut KvCache, position: u64, keys_and_gates: [MatRef<'_>; 2]) {
        let (group, width, row_len) = (self.sparsity.group as u64, index.shape.head_dim, index.shape.row_len());
        index.append(exec, position, keys_and_gates);
        let (mut rows, mut key) = (Scratch::new(group as usize * row_len), Scratch::new(width));
        let end = position + keys_and_gates[0].rows() as u64;
        for first in (position / group..end / group).map(|whole| whole * group) {
            rows.chunks_mut(row_len).zip(first..).for_each(|(row, token)| index.read(0, token, row));
            self.pool(exec, MatRef::new(&rows, row_len), first, &mut key);
            index.append(exec, first + group - 1, [MatRef::new(&key, width); 2]);
        }
    }

    /// The key of the group that starts at the position `first`, from its cached `rows`.
    fn pool(&self, exec: Exec, rows: MatRef<'_>, first: u64, key: &mut [f32]) {
        let (width, slots) = (key.len(), 0..rows.rows());
        match &self.kind {
            IndexerKind::Mean { rope, .. } => {
                for (column, key) in key.iter_mut().enumerate() {
                    *key = slots.clone().map(|slot| rows.row(slot)[column]).sum::<f32>() / slots.len() as f32;
                }
                self.k_norm.write(exec, None, MatMut::new(key, width));
                rope.apply_at(exec, first, key);
            }
            IndexerKind::Gated { slot_bias, .. } => {
                for (column, key) in key.iter_mut().enumerate() {
                    let logit = |slot: usize| rows.row(slot)[width + column] + slot_bias[slot * width + column];
                    let (largest, mut sum, mut total) = (slots.clone().map(logit).fold(f32::MIN, f32::max), 0.0, 0.0);
                    for slot in slots.clone() {
                        let weight = (logit(slot) - largest).exp();
                        (sum, total) = (sum + weight * rows.row(slot)[column], total + weight);
                    }
                    *key = sum / total;
                }
            }
        }
    }
}

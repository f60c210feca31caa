//! Qwen's per-layer embedding: a large table, in which each token looks up the last few tokens together.

use linattn_kernels::MatMut;

use crate::{
    Linear, Norm,
    exec::{Exec, FLOPS_PER_VALUE, Scratch},
    nn::{
        Convolution, Pointwise, Residual, Sequences,
        elementwise::add_scaled,
        project::{plain, project_each},
    },
};

/// The rows of the table that one head may read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeadRows {
    pub first: usize,
    /// At least 1.
    pub count: usize,
}

/// Each head hashes the n-gram that ends at a token to a row. The first heads take two tokens, the next three, and so on.
#[derive(Clone, Debug)]
pub(crate) struct NgramTable {
    /// For a token, for the one before it, and so on.
    pub multipliers: Vec<i64>,
    pub heads: Vec<HeadRows>,
    /// An n-gram does not reach back past this token, nor past the start of the stream. It is filled up with it.
    pub end_token: u32,
    /// The table's parts, each with the number of its first row.
    pub shards: Vec<(usize, Linear)>,
}

impl NgramTable {
    /// Fills `embedding` with each head's row. `id(n)` is the token `n` places before the one that looks.
    pub fn look_up(&self, id: impl Fn(usize) -> i64, embedding: &mut [f32]) {
        let (width, per_length) = (embedding.len() / self.heads.len(), self.heads.len() / (self.multipliers.len() - 1));
        let (mut hash, mut has_ended) = (id(0).wrapping_mul(self.multipliers[0]), false);
        for (index, (head, values)) in self.heads.iter().zip(embedding.chunks_mut(width)).enumerate() {
            if index % per_length == 0 {
                let (back, end) = (1 + index / per_length, i64::from(self.end_token));
                has_ended |= id(back) == end;
                hash ^= if has_ended { end } else { id(back) }.wrapping_mul(self.multipliers[back]);
            }
            let row = head.first + hash.rem_euclid(head.count as i64) as usize;
            let (first, shard) = &self.shards[self.shards.partition_point(|&(first, _)| first <= row) - 1];
            shard.weights.unpack_row(row - first, values);
        }
    }
}

/// It works on all the residual streams, whose norm is the query. Each stream gets the value as far as its query
/// agrees with its key.
#[derive(Clone, Debug)]
pub(crate) struct NgramLayer {
    pub table: NgramTable,
    pub key_proj: Linear,
    pub value_proj: Linear,
    /// These two have a group for each stream.
    pub key_norm: Norm,
    pub conv_norm: Norm,
    /// That of the gated values, and one that only keeps the stream's last ids. It has each id less the end token's, so
    /// that a history of zeros is the start of a stream.
    pub convolutions: [Convolution; 2],
}

impl NgramLayer {
    pub fn flops_per_token(&self) -> usize {
        self.key_proj.flops_per_row() + self.value_proj.flops_per_row() + 2 * self.convolutions[0].taps.len()
    }

    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        let (width, d_model) = (self.key_proj.outputs(), self.value_proj.outputs());
        let ids = sequences.ids.as_deref().expect("a model with several residual streams passes on its ids");
        let mut offsets = Scratch::new(ids.len());
        offsets.iter_mut().zip(ids).for_each(|(offset, &id)| *offset = id as f32 - self.table.end_token as f32);

        let embeddings = self.embed(exec, &offsets, sequences);
        let [mut gated, values] =
            project_each(exec, (&embeddings).into(), [&self.key_proj, &self.value_proj].map(plain));
        self.key_norm.apply_in_place(exec, &mut gated);
        let queries = residual.input().prepare(exec, width, None);

        // gated = sigmoid(signed √(key·query / √d_model)) · value, in the place of the key
        exec.map_rows(&mut gated, d_model, |rows, keys| {
            for (row, key) in rows.zip(keys.chunks_mut(d_model)) {
                let product: f32 = key.iter().zip(&queries[row * d_model..]).map(|(key, query)| key * query).sum();
                let score = product / (d_model as f32).sqrt();
                let root = if score == 0.0 { 0.0 } else { score.abs().max(1e-6).sqrt().copysign(score) };
                key.fill(0.0);
                add_scaled(key, 1.0 / (1.0 + (-root).exp()), &values[row * d_model / width * d_model..]);
            }
        });

        // streams += gated + silu(conv1d(conv_norm(gated)))
        let mut normed = Scratch::copy_of(&gated);
        self.conv_norm.apply_in_place(exec, &mut normed);
        let activations = [Pointwise::SILU, Pointwise::IDENTITY];
        let [filtered, _] = Convolution::forward(&self.convolutions, exec, [&normed, &offsets], activations, sequences);
        exec.map_rows(residual.output().into_sum(), 1, |at, y| {
            add_scaled(y, 1.0, &gated[at.clone()]);
            add_scaled(y, 1.0, &filtered[at]);
        });
    }

    /// `offsets` are the tokens' ids, as their convolution keeps them.
    fn embed(&self, exec: Exec, offsets: &[f32], sequences: &mut Sequences) -> Scratch {
        let (width, end_token) = (self.key_proj.inputs(), i64::from(self.table.end_token));
        let work = |_, rows: usize| rows * width * FLOPS_PER_VALUE;
        let [embeddings] = sequences.map(exec, [width], &work, &|exec, mut sequence, [y]| {
            let history = sequence.state.take().map(|state| &state.history()[self.convolutions[0].history_len()..]);
            let (history, own) = (history.unwrap_or_default(), sequence.of(offsets, 1));
            exec.map_rows_of(y.rows(), width, y, MatMut::split_rows, |rows, mut y| {
                for (index, row) in rows.enumerate() {
                    let offset = |back| own[..=row].iter().rev().chain(history.iter().rev()).nth(back);
                    let id = |back| end_token.wrapping_add(offset(back).map_or(0, |&offset| offset as i64));
                    self.table.look_up(id, y.row(index));
                }
            });
        });
        embeddings
    }
}

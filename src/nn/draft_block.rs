//! The block with which Qwen3.5 and its like guess the token after next: multi-token prediction.

use linattn_kernels::{Arena, MatMut, MatRef};

use super::{Block, Linear, Norm, Role, Sequences, Stream};
use crate::{
    Precision, Result,
    exec::{Exec, Scratch},
};

/// Its token t is a pair: the model's normed hidden row at t, and the embedding of the token at t + 1. It has a stream
/// of its own, whose only state is the cache of one softmax layer.
#[derive(Clone, Debug)]
pub(crate) struct DraftBlock {
    pub embedding_norm: Norm,
    pub hidden_norm: Norm,
    /// `[d_model, 2 × d_model]`.
    pub join: Linear,
    pub block: Block,
    pub norm: Norm,
}

impl DraftBlock {
    pub fn new_stream(&self, precision: Precision) -> Result<Stream> {
        let layers = self.block.branches.iter().map(|branch| branch.new_state(precision, &mut Arena::default()));
        Ok(Stream::new(layers.collect::<Result<_>>()?, Default::default()))
    }

    /// The rows from which the model's head guesses the tokens at t + 2, and which stand in for the hidden rows at
    /// t + 1. Tokens that serve only as keys just enter the cache, and their rows mean nothing.
    pub fn forward(&self, exec: Exec, embeddings: &[f32], hidden: &[f32], sequences: &mut Sequences) -> Scratch {
        // x = join([norm(embedding), norm(hidden)])
        let (width, mut pairs) = (self.norm.width(), Scratch::new(2 * hidden.len()));
        exec.map_rows(&mut pairs, 2 * width, |rows, pairs| {
            let (left, right) = MatMut::new(pairs, 2 * width).split_cols(width);
            let own = |all| Some(MatRef::new(all, width).slice_rows(rows.clone()));
            self.embedding_norm.write(exec, own(embeddings), left);
            self.hidden_norm.write(exec, own(hidden), right);
        });
        let mut x = self.join.apply(exec, &pairs);

        for (layer, branch) in self.block.branches.iter().enumerate() {
            sequences.layer = layer;
            branch.forward(exec, None, &mut x, sequences);
        }
        for (sequence, stream) in sequences.streams.iter_mut().flat_map(|all| all.iter_mut()).enumerate() {
            stream.tokens += sequences.offsets.rows(sequence..sequence + 1).len() as u64;
        }
        if sequences.role != Role::Keys {
            self.norm.apply_in_place(exec, &mut x);
        }
        x
    }
}

//! Qwen's sparse attention: its usual softmax layer, over only the tokens that an indexer picks.

use super::{Attention, Indexer};
use crate::{
    exec::Exec,
    nn::{Residual, Sequences},
};

#[derive(Clone, Debug)]
pub(crate) struct SparseAttention {
    pub indexer: Indexer,
    pub attention: Attention,
}

impl SparseAttention {
    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        self.indexer.forward(exec, residual.input(), residual.input(), sequences);
        self.attention.forward(exec, residual, sequences);
    }

    pub(super) fn flops_per_token(&self) -> usize {
        self.indexer.flops_per_token() + self.attention.flops_per_token()
    }
}

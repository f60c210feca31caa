//! The operators' inputs, checked once so that the rest can rely on their shapes.

use std::ops::Range;

use linattn_kernels::StateShape;

use super::{AttentionState, Heads, Rows};
use crate::{
    Engine, Error, Result,
    error::{check_len, try_zeros, volume},
    exec::memory,
    limits,
};

/// Queries, keys and values, with an optional key mask and packing.
#[derive(Clone, Copy, Debug)]
pub struct Qkv<'a> {
    q: Heads<'a>,
    k: Heads<'a>,
    v: Heads<'a>,
    key_mask: Option<&'a [bool]>,
    cu_seqlens: Option<&'a [usize]>,
}

impl<'a> Qkv<'a> {
    /// Keys and values may differ in width, and adjacent heads may share: several query heads one
    /// key and value head, or several value heads one query and key head.
    pub fn new(q: Heads<'a>, k: Heads<'a>, v: Heads<'a>) -> Result<Self> {
        let ([batch, _, query_heads, key_dim], [_, keys, key_heads, _]) = (q.shape, k.shape);
        let [_, _, value_heads, value_dim] = v.shape;
        let expected = [("k", k, [batch, keys, key_heads, key_dim]), ("v", v, [batch, keys, value_heads, value_dim])];
        if let Some((name, tensor, shape)) = expected.iter().find(|(_, tensor, shape)| tensor.shape != *shape) {
            return Err(Error::shape(*name, shape, &tensor.shape));
        }
        if query_heads.min(value_heads) != key_heads || !query_heads.max(value_heads).is_multiple_of(key_heads) {
            return Err(Error::invalid(format!(
                "cannot group {query_heads} query, {key_heads} key and {value_heads} value heads: \
                 queries or values must match the keys, and the other be a multiple"
            )));
        }
        AttentionState::check_size(value_heads, key_dim, value_dim)?;
        let qkv = Self { q, k, v, key_mask: None, cu_seqlens: None };
        let outputs = volume(&qkv.output_shape()).map_or(u64::MAX, |len| len as u64);
        limits::at_most("the number of values in the output", outputs, (isize::MAX / 4) as u64).map(|()| qkv)
    }

    /// Sets which keys are real, as `[batch, keys]`. What the others hold has no effect.
    pub fn with_key_mask(self, mask: &'a [bool]) -> Result<Self> {
        check_len("the key mask", mask.len(), &self.k.shape[..2]).map(|()| Self { key_mask: Some(mask), ..self })
    }

    /// Divides a batch of one into sequences that lie end to end, by offsets from 0 to `tokens`.
    pub fn with_cu_seqlens(self, offsets: &'a [usize]) -> Result<Self> {
        if self.q.shape[0] != 1 || self.q.shape[1] != self.k.shape[1] {
            return Err(Error::invalid("cu_seqlens needs a batch of one, with as many queries as keys"));
        }
        Offsets::check(offsets, self.q.shape[1]).map(|()| Self { cu_seqlens: Some(offsets), ..self })
    }

    /// The number of sequences, each of which has a state of its own.
    pub fn sequences(&self) -> usize {
        self.cu_seqlens.map_or(self.q.shape[0], |offsets| offsets.len() - 1)
    }

    /// `[batch, queries, heads, value width]`, with the larger number of heads.
    pub fn output_shape(&self) -> [usize; 4] {
        [self.q.shape[0], self.q.shape[1], self.q.shape[2].max(self.v.shape[2]), self.v.shape[3]]
    }

    /// `[sequences, value heads, key width, value width]`: the state of gated attention.
    pub fn state_shape(&self) -> [usize; 4] {
        [self.sequences(), self.v.shape[2], self.k.shape[3], self.v.shape[3]]
    }

    pub(super) fn zeroed_output(&self) -> Result<Vec<f32>> {
        try_zeros(self.output_shape().iter().product())
    }

    pub(super) fn check_self_attention(&self) -> Result<()> {
        match (self.q.shape[1], self.k.shape[1]) {
            (queries, keys) if queries == keys => Ok(()),
            (queries, keys) => Err(Error::invalid(format!(
                "q has {queries} tokens and k has {keys}, but they may differ only in bidirectional mode"
            ))),
        }
    }

    pub(super) fn operands(&self) -> Operands<'a> {
        let Self { q, k, v, .. } = *self;
        let offsets = |tensor: Heads<'_>| self.cu_seqlens.map_or(Offsets::Even(tensor.shape[1]), Offsets::Listed);
        let shape = StateShape { key_dim: k.shape[3], value_dim: v.shape[3] };
        Operands {
            q: q.rows(),
            k: k.rows(),
            v: v.rows(),
            key_mask: self.key_mask,
            layout: HeadLayout::new([q.shape[2], k.shape[2], v.shape[2]], shape),
            sequences: self.sequences(),
            query_offsets: offsets(q),
            key_offsets: offsets(k),
        }
    }
}

/// How many heads there are, and how wide. Each value head has a state.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeadLayout {
    pub query_heads: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub shape: StateShape,
    /// Whether the value heads that share a key head lie `key_heads` apart, as in some GGUF files, and not side by side.
    pub tiled: bool,
}

impl HeadLayout {
    pub fn new([query_heads, key_heads, value_heads]: [usize; 3], shape: StateShape) -> Self {
        Self { query_heads, key_heads, value_heads, shape, tiled: false }
    }

    /// The key head that a value head is written under.
    pub fn key_head(self, value_head: usize) -> usize {
        if self.tiled { value_head % self.key_heads } else { value_head / (self.value_heads / self.key_heads) }
    }

    pub fn query_width(self) -> usize {
        self.query_heads * self.shape.key_dim
    }

    pub fn key_width(self) -> usize {
        self.key_heads * self.shape.key_dim
    }

    pub fn value_width(self) -> usize {
        self.value_heads * self.shape.value_dim
    }

    pub fn output_width(self) -> usize {
        self.output_heads() * self.shape.value_dim
    }

    pub fn output_heads(self) -> usize {
        self.query_heads.max(self.value_heads)
    }

    pub fn queries_per_state(self) -> usize {
        self.output_heads() / self.value_heads
    }

    pub fn state_dims(self) -> [usize; 3] {
        [self.value_heads, self.shape.key_dim, self.shape.value_dim]
    }

    /// The FLOPs that the recurrence needs; the chunked form does more.
    pub fn flops(self, queries: usize, keys: usize) -> usize {
        let passes = queries * self.output_heads() + keys * self.value_heads;
        passes.saturating_mul(2 * self.shape.key_dim * self.shape.value_dim)
    }
}

/// Where sequences lie among rows.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Offsets<'a> {
    /// Each has this many rows.
    Even(usize),
    /// One more boundary than there are sequences. Rows count from the first.
    Listed(&'a [usize]),
}

impl Offsets<'_> {
    /// Checks a user's offsets into `rows` rows.
    pub fn check(offsets: &[usize], rows: usize) -> Result<()> {
        limits::at_most("the batch size", offsets.len().saturating_sub(1) as u64, limits::MAX_SEQUENCES as u64)?;
        if offsets.first() == Some(&0) && offsets.last() == Some(&rows) && offsets.is_sorted() {
            return Ok(());
        }
        Err(Error::invalid(format!("cu_seqlens must run from 0 to the {rows} tokens without decreasing")))
    }

    /// The rows of a run of sequences.
    pub fn rows(self, sequences: Range<usize>) -> Range<usize> {
        match self {
            Self::Even(rows) => sequences.start * rows..sequences.end * rows,
            Self::Listed(offsets) => offsets[sequences.start] - offsets[0]..offsets[sequences.end] - offsets[0],
        }
    }
}

/// Inputs whose shapes agree.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operands<'a> {
    pub q: Rows<'a>,
    pub k: Rows<'a>,
    pub v: Rows<'a>,
    pub key_mask: Option<&'a [bool]>,
    pub layout: HeadLayout,
    pub sequences: usize,
    pub query_offsets: Offsets<'a>,
    pub key_offsets: Offsets<'a>,
}

impl Operands<'_> {
    /// A call without states keeps one for each thread, with its residues.
    pub fn check_room_for_states(&self, engine: &Engine) -> Result<()> {
        let one = 2 * self.layout.value_heads * self.layout.shape.head_len() * size_of::<f32>();
        let at_once = if one < memory::SMALL { 1 } else { self.sequences.min(engine.threads()) };
        memory::check("the operator's states", one as u64 * at_once as u64)
    }

    /// An estimate of the work in a run of sequences, as the FLOPs that would take as long.
    pub fn flops(&self, sequences: Range<usize>) -> usize {
        // Each sequence moves its state through memory, and a narrow head wastes most of a vector.
        const STATE_TRAFFIC_IN_TOKENS: usize = 4;
        let StateShape { key_dim, value_dim } = self.layout.shape;
        let layout =
            HeadLayout { shape: StateShape { key_dim: key_dim + 16, value_dim: value_dim + 16 }, ..self.layout };
        let overhead = sequences.len() * STATE_TRAFFIC_IN_TOKENS;
        let queries = self.query_offsets.rows(sequences.clone()).len();
        layout.flops(queries + overhead, self.key_offsets.rows(sequences).len() + overhead)
    }
}

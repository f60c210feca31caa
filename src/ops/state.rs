use std::fmt;

use linattn_kernels::{Arena, Buffer, PANEL, StateShape, padded};

use crate::{Result, error::check_len, exec::memory, limits};

/// The keys and values that one sequence has seen, summed. Its size is fixed, and its accuracy
/// does not decay with their number.
#[derive(Clone)]
pub struct AttentionState {
    pub(super) heads: usize,
    pub(super) shape: StateShape,
    pub(super) tokens: u64,
    /// In the kernels' layout, head after head, like `residues`.
    pub(super) sums: Buffer,
    /// All zero unless `StateShape::is_compensated(tokens)`.
    pub(super) residues: Buffer,
}

impl AttentionState {
    /// More tokens than any stream will have, and far from overflowing the count.
    pub(crate) const MAX_TOKENS: u64 = 1 << 62;

    /// An empty state for `heads` value heads.
    pub fn new(heads: usize, key_dim: usize, value_dim: usize) -> Result<Self> {
        Self::check_size(heads, key_dim, value_dim)?;
        Self::zeros(heads, StateShape { key_dim, value_dim })
    }

    /// `count` empty states. If they do not fit in memory together, it fails before it makes any.
    pub fn many(count: usize, heads: usize, key_dim: usize, value_dim: usize) -> Result<Vec<Self>> {
        Self::check_size(heads, key_dim, value_dim)?;
        let shape = StateShape { key_dim, value_dim };
        let each = 2 * (heads * shape.head_len() + PANEL) * size_of::<f32>() + size_of::<Self>();
        memory::check("the states", (count as u64).saturating_mul(each as u64))?;
        (0..count).map(|_| Self::zeros(heads, shape)).collect()
    }

    pub(crate) fn check_size(heads: usize, key_dim: usize, value_dim: usize) -> Result<()> {
        limits::positive("the number of heads", heads, limits::MAX_WIDTH)?;
        limits::positive("the key width", key_dim, limits::MAX_WIDTH)?;
        limits::positive("the value width", value_dim, limits::MAX_WIDTH)?;
        let floats = heads as u64 * key_dim as u64 * padded(value_dim) as u64;
        limits::at_most("the number of floats in a state", floats, limits::MAX_STATE_FLOATS as u64)
    }

    pub(crate) fn zeros(heads: usize, shape: StateShape) -> Result<Self> {
        Self::zeros_in(&mut Arena::default(), heads, shape)
    }

    pub(crate) fn zeros_in(arena: &mut Arena, heads: usize, shape: StateShape) -> Result<Self> {
        let mut zeros = || memory::buffer_in(arena, "a state", heads * shape.head_len());
        Ok(Self { heads, shape, tokens: 0, sums: zeros()?, residues: zeros()? })
    }

    /// A clone, or an error if there is no memory for one.
    pub fn try_clone(&self) -> Result<Self> {
        let mut copy = Self::zeros(self.heads, self.shape)?;
        copy.copy_from(self);
        Ok(copy)
    }

    /// Becomes equal to a state of the same shape.
    pub(crate) fn copy_from(&mut self, other: &Self) {
        self.sums.copy_from_slice(&other.sums);
        if StateShape::is_compensated(self.tokens.max(other.tokens)) {
            self.residues.copy_from_slice(&other.residues);
        }
        self.tokens = other.tokens;
    }

    /// `[heads, key width, value width]`.
    pub fn shape(&self) -> [usize; 3] {
        [self.heads, self.shape.key_dim, self.shape.value_dim]
    }

    /// How many tokens it has seen, masked ones included.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// Forgets everything.
    pub fn reset(&mut self) {
        self.sums.fill(0.0);
        if StateShape::is_compensated(self.tokens) {
            self.residues.fill(0.0);
        }
        self.tokens = 0;
    }

    /// Everything but the token count, as `[2, heads, K, V + 1]`. The last axis has a row of `S` and
    /// then its element of `z`; the first has the sums and then what rounding has dropped from them.
    pub fn to_array(&self) -> Vec<f32> {
        let mut array = Vec::new();
        self.export(&mut array);
        array
    }

    /// The state with this [`shape`](Self::shape), [`array`](Self::to_array) and [`tokens`](Self::tokens).
    pub fn from_array(shape: [usize; 3], array: &[f32], tokens: u64) -> Result<Self> {
        let [heads, key_dim, value_dim] = shape;
        Self::check_size(heads, key_dim, value_dim)?;
        check_len("the state", array.len(), &Self::plain_shape(shape))?;
        limits::at_most("the state's token count", tokens, Self::MAX_TOKENS)?;
        let mut state = Self::zeros(heads, StateShape { key_dim, value_dim })?;
        state.import(array, tokens);
        Ok(state)
    }

    /// The shape of the plain form: sums and then residues, with `z` as each head's last column.
    pub(crate) fn plain_shape([heads, key_dim, value_dim]: [usize; 3]) -> [usize; 4] {
        [2, heads, key_dim, value_dim + 1]
    }

    /// Appends the plain form to `plain`.
    pub(crate) fn export(&self, plain: &mut Vec<f32>) {
        let head_len = self.shape.head_len();
        self.sums
            .chunks(head_len)
            .chain(self.residues.chunks(head_len))
            .for_each(|head| self.shape.export(head, plain));
    }

    /// Replaces the state with a plain form.
    pub(crate) fn import(&mut self, plain: &[f32], tokens: u64) {
        self.reset();
        self.tokens = tokens;
        let head_len = self.shape.head_len();
        let residues = if StateShape::is_compensated(tokens) { &mut self.residues[..] } else { &mut [] };
        let heads = self.sums.chunks_mut(head_len).chain(residues.chunks_mut(head_len));
        for (head, plain) in heads.zip(plain.chunks(self.shape.key_dim * (self.shape.value_dim + 1))) {
            self.shape.import(plain, head);
        }
    }
}

impl fmt::Debug for AttentionState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AttentionState").field("shape", &self.shape()).field("tokens", &self.tokens).finish()
    }
}

use std::ops::Range;

use bytemuck::Pod;

use crate::{
    Error, Result,
    error::{check_len, whole_rows},
    limits,
    ops::Offsets,
};

/// Sequences of tokens. A token is a vector of floats, as wide as the model's input, or else one `u32` id, and then
/// there is no last axis. The output has the same layout, unless the model pools each sequence into one row.
///
/// It is checked against the model when it is used.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Batch<'a, T = f32> {
    pub(crate) x: &'a [T],
    pub(crate) sequences: usize,
    /// Where each sequence lies, with its padding.
    pub(crate) offsets: Offsets<'a>,
    lengths: Option<&'a [usize]>,
}

impl<'a, T> Batch<'a, T> {
    /// Sequences of equal length: `x` is `[sequences, tokens, width]`.
    pub fn new(x: &'a [T], sequences: usize, tokens: usize) -> Self {
        Self { x, sequences, offsets: Offsets::Even(tokens), lengths: None }
    }

    /// Sequences padded at the end: `x` is `[lengths.len(), tokens, width]`. The padding is never
    /// read, and comes out as zeros.
    pub fn padded(x: &'a [T], lengths: &'a [usize], tokens: usize) -> Self {
        Self { lengths: Some(lengths), ..Self::new(x, lengths.len(), tokens) }
    }

    /// Sequences that lie end to end: `x` is `[tokens, width]`, and `cu_seqlens` has offsets from
    /// 0 to `tokens`.
    pub fn packed(x: &'a [T], cu_seqlens: &'a [usize]) -> Self {
        Self { x, sequences: cu_seqlens.len().saturating_sub(1), offsets: Offsets::Listed(cu_seqlens), lengths: None }
    }

    pub(crate) fn check(&self, width: usize) -> Result<()> {
        match self.offsets {
            Offsets::Listed(offsets) => Offsets::check(offsets, whole_rows("the input", self.x.len(), width)?),
            Offsets::Even(tokens) => {
                limits::at_most("the batch size", self.sequences as u64, limits::MAX_SEQUENCES as u64)?;
                check_len("the input", self.x.len(), &[self.sequences, tokens, width])?;
                match self.lengths.into_iter().flatten().enumerate().find(|&(_, &length)| length > tokens) {
                    Some((i, length)) => {
                        Err(Error::invalid(format!("length {length} of sequence {i} exceeds the {tokens} tokens")))
                    }
                    None => Ok(()),
                }
            }
        }
    }

    /// The same bits as another type of the same size.
    pub(crate) fn cast<U: Pod>(self) -> Batch<'a, U>
    where
        T: Pod,
    {
        Batch {
            x: bytemuck::cast_slice(self.x),
            sequences: self.sequences,
            offsets: self.offsets,
            lengths: self.lengths,
        }
    }

    /// The rows of one sequence, without its padding.
    pub(crate) fn real_rows(&self, sequence: usize) -> Range<usize> {
        let rows = self.offsets.rows(sequence..sequence + 1);
        self.lengths.map_or(rows.clone(), |lengths| rows.start..rows.start + lengths[sequence])
    }

    /// The number of rows, with the padding.
    pub(crate) fn rows(&self) -> usize {
        self.offsets.rows(0..self.sequences).len()
    }

    /// The number of real tokens.
    pub(crate) fn tokens(&self) -> usize {
        self.lengths.map_or(self.rows(), |lengths| lengths.iter().sum())
    }

    /// A run of the sequences, whose tokens are `width` wide.
    pub(crate) fn slice(&self, range: Range<usize>, width: usize) -> Self {
        let rows = self.offsets.rows(range.clone());
        Self {
            x: &self.x[rows.start * width..rows.end * width],
            sequences: range.len(),
            offsets: match self.offsets {
                Offsets::Listed(offsets) => Offsets::Listed(&offsets[range.start..=range.end]),
                even => even,
            },
            lengths: self.lengths.map(|lengths| &lengths[range]),
        }
    }
}

impl Batch<'_, u32> {
    /// Fails unless each real token of a checked batch is in the vocabulary.
    pub(crate) fn check_ids(&self, vocab_size: usize) -> Result<()> {
        for sequence in 0..self.sequences {
            let ids = &self.x[self.real_rows(sequence)];
            if let Some(token) = ids.iter().position(|&id| id as usize >= vocab_size) {
                return Err(Error::TokenId { id: ids[token].into(), position: vec![sequence, token], vocab_size });
            }
        }
        Ok(())
    }
}

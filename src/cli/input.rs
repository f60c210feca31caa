//! The batch that `run` reads, a run of tokens at a time.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use linattn_kernels::Random;

use super::npy::Npy;
use crate::{
    Error, Result,
    error::{check_finite, in_file, try_zeros},
    files::Encoding,
    limits,
};

/// The most values that are held in memory whole, for want of an order to stream them in.
pub(super) const MAX_UNSTREAMED_VALUES: u64 = 1 << 30;

pub(super) struct Input {
    /// `[T, D]` or `[B, T, D]`.
    pub shape: Vec<usize>,
    pub sequences: usize,
    pub tokens: usize,
    /// What errors call it.
    pub name: PathBuf,
    width: usize,
    source: Source,
}

enum Source {
    Generated,
    /// A C-order file, and how many values into it the reader is.
    Streamed {
        npy: Npy,
        encoding: Encoding,
        position: usize,
    },
    Fortran(Vec<f32>),
}

impl Input {
    pub fn generated(width: usize) -> Self {
        let (sequences, tokens, name) = (8, 1024, "the generated batch".into());
        Self { shape: vec![sequences, tokens, width], sequences, tokens, name, width, source: Source::Generated }
    }

    pub fn open(path: &Path, width: usize) -> Result<Self> {
        in_file(path, || {
            let mut npy = Npy::open(path)?;
            let (encoding, shape) = (npy.float_encoding()?, npy.shape.clone());
            let (sequences, tokens) = match shape[..] {
                [tokens, found] if found == width => (1, tokens),
                [sequences, tokens, found] if found == width => (sequences, tokens),
                _ => {
                    let expected = format!("[tokens, {width}] or [batch, tokens, {width}]");
                    return Err(Error::invalid(format!("the input: expected shape {expected}, found {shape:?}")));
                }
            };
            limits::at_most("the batch size", sequences as u64, limits::MAX_SEQUENCES as u64)?;
            let source = if npy.fortran_order {
                let len = sequences * tokens * width;
                limits::at_most(
                    "the number of values in Fortran order (C order has no limit)",
                    len as u64,
                    MAX_UNSTREAMED_VALUES,
                )?;
                let mut values = try_zeros(len)?;
                encoding.read(&mut npy.reader, npy.big_endian, &mut values)?;
                Source::Fortran(values)
            } else {
                Source::Streamed { npy, encoding, position: 0 }
            };
            Ok(Self { shape, sequences, tokens, name: path.into(), width, source })
        })
    }

    /// How many values precede a token in C order.
    pub fn offset(&self, sequence: usize, token: usize) -> usize {
        (sequence * self.tokens + token) * self.width
    }

    /// Fills `x` with some tokens of a sequence, which must be finite. Calls go in C order.
    pub fn read(&mut self, sequence: usize, tokens: Range<usize>, x: &mut [f32]) -> Result<()> {
        let first = self.offset(sequence, tokens.start);
        in_file(&self.name, || {
            let rows = x.chunks_mut(self.width).zip(tokens);
            match &mut self.source {
                Source::Generated => rows.for_each(|(row, token)| {
                    let seed = (sequence * self.tokens + token) as u64;
                    row.copy_from_slice(&Random::new(seed).uniform(self.width, 1.0));
                }),
                Source::Fortran(values) => rows.for_each(|(row, token)| {
                    let column =
                        values[token * self.sequences + sequence..].iter().step_by(self.sequences * self.tokens);
                    row.iter_mut().zip(column).for_each(|(slot, &value)| *slot = value);
                }),
                Source::Streamed { npy, encoding, position } => {
                    npy.reader.seek_relative(((first - *position) * encoding.size()) as i64)?;
                    encoding.read(&mut npy.reader, npy.big_endian, x)?;
                    *position = first + x.len();
                }
            }
            check_finite("the input", x, first, &self.shape)
        })
    }
}

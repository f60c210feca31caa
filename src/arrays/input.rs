//! The batch that `run` reads, a run of tokens at a time.

use std::{
    io::{Seek, SeekFrom},
    mem,
    ops::Range,
    path::{Path, PathBuf},
};

use linattn_kernels::Random;
use xxhash_rust::xxh3::Xxh3Default;

use super::{encoding::Encoding, npy::Npy};
use crate::{
    Error, Result,
    error::{check_finite, in_file, try_zeros},
    files::watch::{self, Watch},
    limits,
    model::Network,
    nn::ends::TokenBuffer,
};

/// The most values that are held in memory whole, for want of an order to stream them in.
pub(super) const MAX_UNSTREAMED_VALUES: u64 = 1 << 30;

/// Few enough to stay in the cache.
const REREAD_VALUES: usize = 1 << 16;

pub(super) struct Input {
    /// `[T, D]` or `[B, T, D]`; for token ids, `[T]` or `[B, T]`.
    pub shape: Vec<usize>,
    pub sequences: usize,
    pub tokens: usize,
    /// What errors call it.
    pub name: PathBuf,
    width: usize,
    /// If the rows are token ids.
    vocab_size: Option<usize>,
    source: Source,
    watch: Option<Watch>,
    /// Of all the values that have been read.
    digest: Xxh3Default,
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
    /// A file in either order, and how many ids into it the reader is.
    Ids {
        npy: Npy,
        position: usize,
    },
}

impl Source {
    fn floats(mut npy: Npy) -> Result<Self> {
        let encoding = npy.float_encoding()?;
        if !npy.fortran_order {
            return Ok(Self::Streamed { npy, encoding, position: 0 });
        }
        let len = npy.shape.iter().product();
        let what = "the number of values in Fortran order (C order has no limit)";
        limits::at_most(what, len as u64, MAX_UNSTREAMED_VALUES)?;
        let mut values = try_zeros(len)?;
        encoding.read(&mut npy.reader, npy.big_endian, &mut values)?;
        Ok(Self::Fortran(values))
    }
}

impl Input {
    pub fn generated(network: &Network) -> Self {
        let (width, vocab_size, name) =
            (network.input.width(), network.input.vocab_size(), "the generated batch".into());
        // The first sequence is verified, which takes long for a language model.
        let most = if vocab_size.is_some() { 64 } else { 1024 };
        let tokens = network.context_length.unwrap_or(most).min(most) as usize;
        let shape = if vocab_size.is_some() { vec![8, tokens] } else { vec![8, tokens, width] };
        let (source, digest) = (Source::Generated, Xxh3Default::new());
        Self { sequences: shape[0], tokens: shape[1], shape, name, width, vocab_size, source, watch: None, digest }
    }

    pub fn open(path: &Path, network: &Network) -> Result<Self> {
        let watch = Watch::start(path)?;
        let input = Self::open_unwatched(path, network);
        let input = watch.check().and(input)?;
        Ok(Self { watch: Some(watch), ..input })
    }

    fn open_unwatched(path: &Path, network: &Network) -> Result<Self> {
        let (width, vocab_size) = (network.input.width(), network.input.vocab_size());
        in_file(path, || {
            let npy = Npy::open(path)?;
            let shape = npy.shape.clone();
            let (leading, expected) = match vocab_size {
                Some(_) => (Some(&shape[..]), "[tokens] or [batch, tokens] of token ids".into()),
                None => (shape.strip_suffix(&[width]), format!("[tokens, {width}] or [batch, tokens, {width}]")),
            };
            let (sequences, tokens) = match leading {
                Some(&[tokens]) => (1, tokens),
                Some(&[sequences, tokens]) => (sequences, tokens),
                _ => return Err(Error::invalid(format!("the input: expected shape {expected}, found {shape:?}"))),
            };
            limits::at_most("the batch size", sequences as u64, limits::MAX_SEQUENCES as u64)?;
            let source = match vocab_size {
                Some(_) => npy.integer_size().map(|_| Source::Ids { npy, position: 0 })?,
                None => Source::floats(npy)?,
            };
            let digest = Xxh3Default::new();
            Ok(Self { shape, sequences, tokens, name: path.into(), width, vocab_size, source, watch: None, digest })
        })
    }

    /// The shape of what `network` makes of it.
    pub fn output_shape(&self, network: &Network) -> Vec<usize> {
        let leading = self.shape.len() - usize::from(self.vocab_size.is_none()) - usize::from(network.output.is_pooled);
        self.shape[..leading].iter().copied().chain([network.output_width()]).collect()
    }

    /// How many rows precede a token in C order.
    pub fn row(&self, sequence: usize, token: usize) -> usize {
        sequence * self.tokens + token
    }

    /// Fills some `rows` of `x` with tokens of a sequence, which must be finite or in the vocabulary. Calls go in C order.
    pub fn read(
        &mut self,
        sequence: usize,
        tokens: Range<usize>,
        x: &mut TokenBuffer,
        rows: Range<usize>,
    ) -> Result<()> {
        let read = match x {
            TokenBuffer::Vectors(x) => {
                self.read_vectors(sequence, tokens, &mut x[rows.start * self.width..rows.end * self.width])
            }
            TokenBuffer::Ids(ids) => self.read_ids(sequence, tokens, &mut ids[rows]),
        };
        read.or_else(|error| self.check_unchanged().and(Err(error)))
    }

    /// Fails if the file's size or time says that it has been written to.
    pub fn check_unchanged(&self) -> Result<()> {
        self.watch.as_ref().map_or(Ok(()), Watch::check)
    }

    /// Reads each sequence's real tokens a second time, and fails if they differ from the first.
    /// A program that writes through a memory map need not change the file's time.
    pub fn check_by_reading_again(&mut self, length: impl Fn(usize) -> usize) -> Result<()> {
        let (Source::Streamed { npy, .. } | Source::Ids { npy, .. }) = &mut self.source else { return Ok(()) };
        // Unlike a relative seek, this drops what is buffered.
        #[expect(clippy::seek_from_current)]
        in_file(&self.name, || Ok(npy.reader.seek(SeekFrom::Current(0))?))?;
        let first_digest = mem::take(&mut self.digest).digest();
        let step = REREAD_VALUES.div_ceil(self.width);
        let mut x = match self.vocab_size {
            Some(_) => TokenBuffer::Ids(try_zeros(step)?),
            None => TokenBuffer::Vectors(try_zeros(step * self.width)?),
        };
        for sequence in 0..self.sequences {
            for start in (0..length(sequence)).step_by(step) {
                let tokens = start..length(sequence).min(start + step);
                self.read(sequence, tokens.clone(), &mut x, 0..tokens.len())?;
            }
        }
        in_file(&self.name, || if self.digest.digest() == first_digest { Ok(()) } else { Err(watch::changed()) })
    }

    fn read_ids(&mut self, sequence: usize, tokens: Range<usize>, ids: &mut [u32]) -> Result<()> {
        let vocab_size = self.vocab_size.unwrap_or_default();
        in_file(&self.name, || {
            for (slot, token) in ids.iter_mut().zip(tokens) {
                let row = sequence * self.tokens + token;
                let Source::Ids { npy, position } = &mut self.source else {
                    *slot = Random::new(row as u64).between(0, vocab_size - 1) as u32;
                    continue;
                };
                let at = if npy.fortran_order { token * self.sequences + sequence } else { row };
                npy.reader.seek_relative((at as i64 - *position as i64) * npy.integer_size()? as i64)?;
                let id = npy.read_integer()?;
                if !(0..vocab_size as i128).contains(&id) {
                    let position = [sequence, token][2 - self.shape.len()..].to_vec();
                    return Err(Error::TokenId { id, position, vocab_size });
                }
                (*slot, *position) = (id as u32, at + 1);
            }
            self.digest.update(bytemuck::cast_slice(ids));
            Ok(())
        })
    }

    fn read_vectors(&mut self, sequence: usize, tokens: Range<usize>, x: &mut [f32]) -> Result<()> {
        let first = self.row(sequence, tokens.start) * self.width;
        in_file(&self.name, || {
            let rows = x.chunks_mut(self.width).zip(tokens);
            match &mut self.source {
                Source::Generated => rows.for_each(|(row, token)| {
                    row.copy_from_slice(&Random::new((sequence * self.tokens + token) as u64).uniform(self.width, 1.0));
                }),
                Source::Ids { .. } => unreachable!("a model with a vocabulary reads ids"),
                Source::Fortran(values) => rows.for_each(|(row, token)| {
                    let column =
                        values[token * self.sequences + sequence..].iter().step_by(self.sequences * self.tokens);
                    row.iter_mut().zip(column).for_each(|(slot, &value)| *slot = value);
                }),
                Source::Streamed { npy, encoding, position } => {
                    npy.reader.seek_relative((first as i64 - *position as i64) * encoding.size() as i64)?;
                    encoding.read(&mut npy.reader, npy.big_endian, x)?;
                    *position = first + x.len();
                }
            }
            self.digest.update(bytemuck::cast_slice(x));
            check_finite("the input", x, first, &self.shape)
        })
    }
}

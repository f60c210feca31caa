//! The ends of a model: what turns its input into rows for the blocks, and their rows into its output.

mod pooling;
mod positions;
mod tokens;

use std::{ops::Range, sync::Arc};

pub(crate) use pooling::Pooling;
pub(crate) use positions::{Positions, Sinusoids};
pub(crate) use tokens::{TokenBuffer, Tokens};

use super::{Linear, Norm, Sequences, hyper::ResidualStreams};
use crate::exec::{Exec, Scratch};

#[derive(Clone)]
pub(crate) enum InputLayer {
    Projection(Linear),
    /// `[vocab_size, d_model]`. The head may be the same matrix.
    Embedding(Arc<Linear>),
}

/// `norm(scale · layer(x)) + positions`, where any step may be absent.
#[derive(Clone)]
pub(crate) struct InputEnd {
    pub d_model: usize,
    pub layer: Option<InputLayer>,
    pub scale: f32,
    pub norm: Option<Norm>,
    pub positions: Option<Positions>,
}

/// `head(pooling(scale · norm(x)))`, where any step may be absent.
#[derive(Clone)]
pub(crate) struct OutputEnd {
    /// If the blocks have several residual streams, which become one before the norm.
    pub streams: Option<ResidualStreams>,
    pub norm: Option<Norm>,
    pub scale: f32,
    /// What a stream keeps of its rows. A language model keeps the last, from which it predicts.
    pub pooling: Option<Pooling>,
    /// Whether the model's output is a row for each sequence, and not for each token.
    pub is_pooled: bool,
    /// A classifier's padding token, which pooling passes over at the end of a sequence.
    pub unpooled_token: Option<u32>,
    pub head: Option<Arc<Linear>>,
}

impl InputEnd {
    /// The number of ids, if the input is made of them.
    pub fn vocab_size(&self) -> Option<usize> {
        if let Some(InputLayer::Embedding(table)) = &self.layer { Some(table.outputs()) } else { None }
    }

    /// The values in one token of input.
    pub fn width(&self) -> usize {
        match &self.layer {
            Some(InputLayer::Projection(linear)) => linear.inputs(),
            Some(InputLayer::Embedding(_)) => 1,
            None => self.d_model,
        }
    }

    /// An empty one for its kind of tokens.
    #[cfg(feature = "cli")]
    pub fn new_buffer(&self) -> TokenBuffer {
        if self.vocab_size().is_some() { TokenBuffer::Ids(Vec::new()) } else { TokenBuffer::Vectors(Vec::new()) }
    }

    pub fn flops_per_token(&self) -> usize {
        if let Some(InputLayer::Projection(linear)) = &self.layer { linear.flops_per_row() } else { 0 }
    }

    /// The first block's input for some checked tokens. It lies in `room`, unless it is `x` itself.
    pub fn forward<'a>(&self, exec: Exec, x: Tokens<'a>, sequences: &Sequences, room: &'a mut Scratch) -> &'a [f32] {
        let width = self.d_model;
        *room = match &self.layer {
            None if self.scale == 1.0 && self.norm.is_none() && self.positions.is_none() => return x.vectors(),
            None => Scratch::copy_of(x.vectors()),
            Some(InputLayer::Projection(linear)) => linear.apply(exec, x.vectors()),
            Some(InputLayer::Embedding(table)) => table.look_up(exec, x.ids()),
        };
        scale(room, self.scale);
        self.norm.iter().for_each(|norm| norm.apply_in_place(exec, room));
        if let Some(positions) = &self.positions {
            for sequence in 0..sequences.count {
                let (rows, first) = (sequences.rows_of(sequence), sequences.position(sequence));
                exec.map_rows(&mut room[rows.start * width..rows.end * width], width, |rows, x| {
                    positions.add(first + rows.start as u64, width, x);
                });
            }
        }
        room
    }
}

impl OutputEnd {
    /// How many of these `rows` of `x` are pooled. A stream that `is_new` has its first, whatever token that is.
    pub fn pooled_len(&self, x: Tokens<'_>, rows: Range<usize>, is_new: bool) -> usize {
        let Some(padding) = self.unpooled_token else { return rows.len() };
        let last = x.ids()[rows.clone()].iter().rposition(|&id| id != padding);
        last.map_or(rows.len().min(is_new.into()), |last| last + 1)
    }

    /// A head after pooling runs once for a sequence, and is left out.
    pub fn flops_per_token(&self) -> usize {
        self.head.as_ref().filter(|_| !self.is_pooled).map_or(0, |head| head.flops_per_row())
    }

    /// Whether the last norm's result is the model's, and all that is wanted of it.
    pub fn ends_with_norm(&self) -> bool {
        self.scale == 1.0 && self.pooling.is_none() && self.head.is_none()
    }
}

pub(crate) fn scale(values: &mut [f32], factor: f32) {
    if factor != 1.0 {
        values.iter_mut().for_each(|value| *value *= factor);
    }
}

//! The ends of a task model: an input layer and positions before the stack, and pooling and a head after it.

mod pooling;
mod positions;

use bytemuck::Pod;
pub(crate) use pooling::Pooling;
pub(crate) use positions::{Positions, Sinusoids};

use super::{Linear, Sequences, Target};
use crate::exec::{Exec, Scratch};

#[derive(Clone)]
pub(crate) enum InputLayer {
    Projection(Linear),
    /// `[vocab_size, d_model]`.
    Embedding(Linear),
}

/// What a model's input is made of: `f32` for vectors, and `u32` for token ids.
pub(crate) trait Token: Pod + Sync {
    const IS_ID: bool;
}

impl Token for f32 {
    const IS_ID: bool = false;
}

impl Token for u32 {
    const IS_ID: bool = true;
}

#[derive(Clone)]
pub(crate) struct Ends {
    pub d_model: usize,
    pub input: Option<InputLayer>,
    pub positions: Option<Positions>,
    pub pooling: Option<Pooling>,
    pub head: Option<Linear>,
}

impl Ends {
    /// A head after pooling runs once for a sequence, and is left out.
    pub fn flops_per_token(&self) -> usize {
        let input = if let Some(InputLayer::Projection(linear)) = &self.input { linear.flops_per_row() } else { 0 };
        input + self.head.as_ref().filter(|_| self.pooling.is_none()).map_or(0, Linear::flops_per_row)
    }

    /// Whether the stack's output is the model's.
    pub fn ends_with_stack(&self) -> bool {
        self.pooling.is_none() && self.head.is_none()
    }

    /// The stack's input for a block of checked tokens, unless that is `x` itself.
    pub fn before_stack<T: Token>(&self, exec: Exec, x: &[T], sequences: &Sequences) -> Option<Scratch> {
        let width = self.d_model;
        let mut hidden = match &self.input {
            None if self.positions.is_none() => return None,
            None => Scratch::copy_of(bytemuck::cast_slice(x)),
            Some(InputLayer::Projection(linear)) => linear.apply(exec, bytemuck::cast_slice(x)),
            Some(InputLayer::Embedding(table)) => table.look_up(exec, bytemuck::cast_slice(x)),
        };
        if let Some(positions) = &self.positions {
            for sequence in 0..sequences.count {
                let (rows, first) = (sequences.rows_of(sequence), sequences.position(sequence));
                exec.map_rows(&mut hidden[rows.start * width..rows.end * width], width, |rows, x| {
                    positions.add(first + rows.start as u64, width, x);
                });
            }
        }
        Some(hidden)
    }

    /// Turns the stack's output into the model's. The streams have counted these tokens already.
    ///
    /// With pooling, `y` gets a row for each sequence: the result for its stream so far, or zeros if that is empty.
    pub fn after_stack(&self, exec: Exec, hidden: &[f32], y: &mut [f32], sequences: &mut Sequences) {
        let head = |x: &[f32], y: &mut [f32]| match &self.head {
            Some(head) => head.write(exec, x, Target::Overwrite(y)),
            None => y.copy_from_slice(x),
        };
        let Some(pooling) = self.pooling else { return head(hidden, y) };

        let width = self.d_model;
        let (mut pooled, mut spare) = (Scratch::new(sequences.count * width), Scratch::new(pooling.state_len(width)));
        for (sequence, pooled) in pooled.chunks_mut(width).enumerate() {
            let (rows, tokens) = (sequences.rows_of(sequence), tokens_so_far(sequences, sequence));
            let state = match &mut sequences.streams {
                Some(streams) => &mut streams[sequence].readout[..],
                None => {
                    spare.fill(0.0);
                    &mut spare[..]
                }
            };
            pooling.update(state, tokens == rows.len() as u64, &hidden[rows.start * width..rows.end * width]);
            pooling.result(state, tokens, pooled);
        }
        head(&pooled, y);
        for (sequence, y) in y.chunks_mut(self.head.as_ref().map_or(width, Linear::outputs)).enumerate() {
            if tokens_so_far(sequences, sequence) == 0 {
                y.fill(0.0);
            }
        }
    }
}

fn tokens_so_far(sequences: &Sequences, sequence: usize) -> u64 {
    if sequences.streams.is_some() { sequences.position(sequence) } else { sequences.rows_of(sequence).len() as u64 }
}

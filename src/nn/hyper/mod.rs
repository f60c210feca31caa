//! Hyper-connections (Zhu and others, 2024): several residual streams in place of one.
//!
//! A token's row holds its streams one after another, `[count, d_model]`. A branch reads a blend of them, and adds its
//! result to each with a weight. Its layer sees one stream, as in any other model.

mod gated;
mod sinkhorn;

pub(crate) use gated::{GatedConnection, GatedRead};
pub(crate) use sinkhorn::SinkhornConnection;

use super::{Residual, Target, elementwise::add_scaled};
use crate::exec::{Exec, Scratch};

/// How a model's streams begin and end. Each starts as a copy of the first block's input.
#[derive(Clone, Debug)]
pub(crate) struct ResidualStreams {
    pub count: usize,
    /// What makes one of them after the last block, and stands for the last norm. Without it, they are averaged.
    pub read: Option<GatedRead>,
}

impl ResidualStreams {
    pub fn spread(&self, exec: Exec, x: &[f32], d_model: usize) -> Scratch {
        let mut streams = Scratch::new(x.len() * self.count);
        exec.map_rows(&mut streams, d_model, |rows, streams| {
            for (row, stream) in rows.zip(streams.chunks_mut(d_model)) {
                stream.copy_from_slice(&x[row / self.count * d_model..][..d_model]);
            }
        });
        streams
    }

    pub fn merge(&self, exec: Exec, streams: &[f32], d_model: usize, y: &mut [f32]) {
        match &self.read {
            Some(read) => drop(read.forward(exec, streams, None, y)),
            None => blend(exec, streams, d_model, y, |_, _| 1.0 / self.count as f32),
        }
    }
}

/// How a branch reads and writes the streams. It has the branch's norm.
#[derive(Clone, Debug)]
pub(crate) enum HyperConnection {
    Gated(GatedConnection),
    Sinkhorn(SinkhornConnection),
}

impl HyperConnection {
    pub(super) fn forward(&self, exec: Exec, streams: &mut [f32], layer: impl FnOnce(Residual<'_>)) {
        match self {
            Self::Gated(connection) => connection.forward(exec, streams, layer),
            Self::Sinkhorn(connection) => connection.forward(exec, streams, layer),
        }
    }

    pub fn flops_per_token(&self) -> usize {
        match self {
            Self::Gated(connection) => connection.flops_per_token(),
            Self::Sinkhorn(connection) => connection.weights_proj.flops_per_row(),
        }
    }
}

/// `y = Σ weight(token, stream) · stream`, for each token.
fn blend(exec: Exec, streams: &[f32], d_model: usize, y: &mut [f32], weight: impl Fn(usize, usize) -> f32 + Sync) {
    let count = streams.len() / y.len();
    exec.map_rows(y, d_model, |tokens, y| {
        y.fill(0.0);
        for (token, y) in tokens.zip(y.chunks_mut(d_model)) {
            let own = streams[token * count * d_model..].chunks(d_model).take(count);
            own.enumerate().for_each(|(index, stream)| add_scaled(y, weight(token, index), stream));
        }
    });
}

/// The result of `layer` for the input `x`.
fn run_apart(x: &[f32], layer: impl FnOnce(Residual<'_>)) -> Scratch {
    let mut y = Scratch::new(x.len());
    layer(Residual::Apart { x: x.into(), y: Target::Overwrite(&mut y) });
    y
}

//! The reference of the ends around a model's blocks.

use linattn_kernels::reference::widen;

use super::layers::{Rows, linear, map, norm, weight_row};
use crate::nn::ends::{InputEnd, InputLayer, Pooling, Positions, Tokens};

/// The first block's input, for tokens from the position `first` on.
pub(super) fn input(end: &InputEnd, x: Tokens<'_>, first: u64) -> Rows {
    let vectors = || -> Rows { x.vectors().chunks(end.width()).map(widen).collect() };
    let rows = match &end.layer {
        None => vectors(),
        Some(InputLayer::Projection(weights)) => linear(weights, &vectors()),
        Some(InputLayer::Embedding(table)) => x.ids().iter().map(|&id| weight_row(table, id as usize)).collect(),
    };
    let mut rows = end.norm.iter().fold(scale(&rows, end.scale), |rows, weights| norm(weights, &rows));
    if let Some(positions) = &end.positions {
        rows.iter_mut().zip(first..).for_each(|(row, position)| add_position(positions, position, row));
    }
    rows
}

pub(super) fn scale(x: &Rows, factor: f32) -> Rows {
    map(x, |_, x| x * f64::from(factor))
}

fn add_position(positions: &Positions, position: u64, row: &mut [f64]) {
    let width = row.len();
    for (column, x) in row.iter_mut().enumerate() {
        let angle = position as f64 / 10_000f64.powf((column - column % 2) as f64 / width as f64);
        *x += match positions {
            Positions::Learned(table) => table[position as usize * width + column].into(),
            Positions::Sinusoidal(_) if column % 2 == 0 => angle.sin(),
            Positions::Sinusoidal(_) => angle.cos(),
        };
    }
}

/// The result after `rows`, which start at the position `first`. `so_far` is laid out as a stream's.
pub(super) fn pool(pooling: Pooling, rows: &Rows, first: u64, so_far: &mut [f64]) -> Vec<f64> {
    for (row, position) in rows.iter().zip(first..) {
        for (kept, &x) in so_far.iter_mut().zip(row) {
            *kept = match pooling {
                Pooling::Mean => *kept + x,
                Pooling::First if position > 0 => *kept,
                Pooling::Max if position > 0 && (kept.is_nan() || *kept > x) => *kept,
                Pooling::First | Pooling::Last | Pooling::Max => x,
            };
        }
    }
    if pooling != Pooling::Mean {
        return so_far.to_vec();
    }
    let ((sums, residues), tokens) = (so_far.split_at(so_far.len() / 2), first + rows.len() as u64);
    sums.iter().zip(residues).map(|(sum, residue)| (sum + residue) / tokens as f64).collect()
}

//! The reference of a [`Model`], with the ends around its stack.

use linattn_kernels::reference::widen;

use super::{
    ReferenceState, check_room,
    layers::{Rows, linear, weight_row},
    stack,
};
use crate::{
    Batch, Model, Result,
    error::try_zeros,
    nn::ends::{InputLayer, Pooling, Positions, Token},
};

impl Model {
    /// What [`forward`](Self::forward) should give, from plain `f64` loops that share no arithmetic
    /// with it. It is far slower.
    pub fn forward_reference(&self, batch: Batch<'_>) -> Result<Vec<f64>> {
        self.reference(batch)
    }

    /// [`forward_reference`](Self::forward_reference) for a model that takes token ids.
    pub fn forward_ids_reference(&self, batch: Batch<'_, u32>) -> Result<Vec<f64>> {
        self.reference(batch)
    }

    fn reference<T: Token>(&self, batch: Batch<'_, T>) -> Result<Vec<f64>> {
        let mut y = try_zeros(self.output_len(batch)?)?;
        self.stack.prepare(batch, None)?;
        let (config, width) = (self.config(), self.config().input_width());
        for sequence in 0..batch.sequences {
            let (rows, mut state) = (batch.real_rows(sequence), ReferenceState::new(&self.stack, None)?);
            let own = self.advance_reference(&batch.x[rows.start * width..rows.end * width], &mut state)?;
            let first_row = if config.is_pooled() { sequence } else { rows.start };
            y[first_row * config.output_width()..][..own.len()].copy_from_slice(&own);
        }
        Ok(y)
    }

    /// Continues one sequence of checked tokens.
    pub(crate) fn advance_reference<T: Token>(&self, x: &[T], state: &mut ReferenceState) -> Result<Vec<f64>> {
        let (ends, first) = (&self.ends, state.tokens);
        let [inputs, outputs] = [self.config().input_width(), self.config().output_width()];
        check_room(&self.stack, first + (x.len() / inputs) as u64, x.len() / inputs, inputs.max(outputs))?;
        let vectors = || -> Rows { bytemuck::cast_slice(x).chunks(inputs).map(widen).collect() };
        let mut rows = match &ends.input {
            None => vectors(),
            Some(InputLayer::Projection(weights)) => linear(weights, &vectors()),
            Some(InputLayer::Embedding(table)) => {
                bytemuck::cast_slice(x).iter().map(|&id: &u32| weight_row(table, id as usize)).collect()
            }
        };
        if let Some(positions) = &ends.positions {
            rows.iter_mut().zip(first..).for_each(|(row, position)| add_position(positions, position, row));
        }
        rows = stack(&self.stack, rows, state);
        if let Some(pooling) = ends.pooling {
            if state.tokens == 0 {
                return Ok(vec![0.0; outputs]);
            }
            rows = vec![pool(pooling, &rows, first, &mut state.pooled)];
        }
        Ok(ends.head.iter().fold(rows, |rows, head| linear(head, &rows)).concat())
    }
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
fn pool(pooling: Pooling, rows: &Rows, first: u64, so_far: &mut [f64]) -> Vec<f64> {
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

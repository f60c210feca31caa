//! Products of bf16 inputs and weights on a matrix unit. It rounds in its own way, so it takes even a lone row.

use super::Projection;
use crate::{
    Kernels, PANEL,
    backend::dispatch,
    matrix_unit::{MAX_PANELS, Operands, ROWS, Sums, Unit},
    tile::{Panels, Product},
};

pub(super) fn project(kernels: Kernels, unit: Unit, job: Projection<'_, u32, u32>) {
    let Projection { product: Product { left, right }, bias, accumulate, mut out } = job;
    let (rows, height) = (left.rows(), left.rows().min(ROWS));
    if rows == 0 {
        return;
    }
    let (mut unit, mut sums) = (unit.configure(height, left.cols()), [Sums::ZERO; MAX_PANELS]);
    for col in (0..out.cols()).step_by(MAX_PANELS * PANEL) {
        let sums = &mut sums[..MAX_PANELS.min((out.cols() - col).div_ceil(PANEL))];
        let right = Panels { data: &right.data[col / PANEL * right.stride..], ..right };
        for first in (0..rows).step_by(height) {
            // The last tile overlaps the one above it, and keeps only the new rows.
            let top = first.min(rows - height);
            unit.multiply(Operands::Bf16, left.slice_rows(top..top + height), right, sums);
            dispatch!(kernels, |_s| for row in first..top + height {
                for (panel, (out, sums)) in out.row(row)[col..].chunks_mut(PANEL).zip(&*sums).enumerate() {
                    let mut sums: [f32; PANEL] = bytemuck::cast(sums.0[row - top]);
                    if let Some(bias) = bias {
                        sums.iter_mut().zip(&bias[col + panel * PANEL..]).for_each(|(sum, bias)| *sum += bias);
                    }
                    out.iter_mut().zip(sums).for_each(|(out, sum)| *out = if accumulate { *out + sum } else { sum });
                }
            });
        }
    }
}

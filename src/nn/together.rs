//! Several projections of the same rows in one fork and join, which matters when decoding.

use linattn_kernels::{MatMut, MatRef, PANEL};

use super::{Linear, WEIGHT_TRAFFIC_IN_ROWS};
use crate::exec::Exec;

/// The widest register tile.
const STRIP: usize = 4 * PANEL;

/// `y = linear(x)` for each job, on one block of rows. Each thread takes a share of the columns of each.
pub(crate) fn write_together<const N: usize>(exec: Exec, x: MatRef<'_>, jobs: [Option<(&Linear, &mut [f32])>; N]) {
    let flops: usize = jobs.iter().flatten().map(|(linear, _)| linear.flops_per_row()).sum();
    let parts = exec.threads_for(x.rows().max(WEIGHT_TRAFFIC_IN_ROWS).saturating_mul(flops));
    let first_output =
        |linear: &Linear, part: usize| (linear.outputs().div_ceil(STRIP) * part / parts * STRIP).min(linear.outputs());

    let jobs = jobs.map(|job| job.map(|(linear, y)| (linear, MatMut::new(y, linear.outputs()))));
    let cut = |(first_part, mut jobs), count| {
        let jobs: &mut [Option<(&Linear, MatMut<'_>)>; N] = &mut jobs;
        let back = jobs.each_mut().map(|job| {
            let (linear, y) = job.take()?;
            let (front, back) =
                y.split_cols(first_output(linear, first_part + count) - first_output(linear, first_part));
            *job = Some((linear, front));
            Some((linear, back))
        });
        ((first_part, jobs.each_mut().map(Option::take)), (first_part + count, back))
    };
    exec.split((0..parts, 1), parts, (0, jobs), &cut, &|exec, _, (part, jobs)| {
        for (linear, y) in jobs.into_iter().flatten().filter(|(_, y)| y.cols() > 0) {
            linear.write_columns(exec, x, first_output(linear, part), y);
        }
    });
}

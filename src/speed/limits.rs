//! Places a workload against what the cores can compute and read.

use serde::Serialize;

use super::{timing::Times, workload::Workload};
use crate::{Engine, Result};

/// More than any cache holds.
const MEMORY_BYTES: usize = 1 << 29;

/// Rates and shares are those of the best turns.
#[derive(Serialize)]
pub(crate) struct Measurement {
    pub name: String,
    pub best_seconds: f64,
    pub median_seconds: f64,
    pub gflops: f64,
    pub fma_peak_gflops: f64,
    pub share_of_peak: f64,
    pub gb_per_second: f64,
    /// For as many bytes as the workload touches.
    pub read_gb_per_second: f64,
    pub share_of_read_rate: f64,
}

pub(crate) fn measure(engine: &Engine, workload: Workload<'_>, rounds: u16) -> Result<Measurement> {
    let reading = Workload::reading(workload.bytes.min(MEMORY_BYTES))?;
    let mut contenders = [workload, Workload::fma_peak(engine), reading].map(|workload| (workload, Times::default()));
    for _ in 0..rounds {
        contenders.iter_mut().try_for_each(|(workload, times)| times.take_turn(engine, workload))?;
    }
    let [gflops, fma_peak_gflops, _] =
        contenders.each_ref().map(|(work, times)| work.flops as f64 / times.best() / 1e9);
    let [gb_per_second, _, read_gb_per_second] =
        contenders.each_ref().map(|(work, times)| work.bytes as f64 / times.best() / 1e9);
    let [(Workload { name, .. }, times), ..] = contenders;
    Ok(Measurement {
        name,
        best_seconds: times.best(),
        median_seconds: times.median(),
        gflops,
        fma_peak_gflops,
        share_of_peak: gflops / fma_peak_gflops,
        gb_per_second,
        read_gb_per_second,
        share_of_read_rate: gb_per_second / read_gb_per_second,
    })
}

/// In GB/s.
pub(crate) fn memory_read_rate(engine: &Engine, rounds: u16) -> Result<f64> {
    let (mut reading, mut times) = (Workload::reading(MEMORY_BYTES)?, Times::default());
    (0..rounds).try_for_each(|_| times.take_turn(engine, &mut reading))?;
    Ok(MEMORY_BYTES as f64 / times.best() / 1e9)
}

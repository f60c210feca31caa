//! Places a workload against what the cores can compute and read.

use serde::Serialize;

use super::{
    timing::Times,
    workload::{Arithmetic, Workload},
};
use crate::{Engine, Result};

/// More than any cache holds.
const MEMORY_BYTES: usize = 1 << 29;

/// Rates and shares are those of the best turns.
#[derive(Default, Serialize)]
pub(crate) struct Measurement {
    pub name: String,
    pub best_seconds: f64,
    pub median_seconds: f64,
    pub gflops: f64,
    pub arithmetic: Arithmetic,
    pub fma_peak_gflops: f64,
    pub int8_peak_gops: f64,
    /// Of the peak for its arithmetic.
    pub share_of_peak: f64,
    pub gb_per_second: f64,
    /// For as many bytes as the workload touches.
    pub read_gb_per_second: f64,
    pub share_of_read_rate: f64,
}

impl Measurement {
    pub fn set_peaks(&mut self, fma_gflops: f64, int8_gops: f64) {
        (self.fma_peak_gflops, self.int8_peak_gops) = (fma_gflops, int8_gops);
        self.share_of_peak = self.gflops / if self.arithmetic == Arithmetic::Int8 { int8_gops } else { fma_gflops };
    }
}

pub(crate) fn measure(engine: &Engine, workload: Workload<'_>, rounds: u16) -> Result<Measurement> {
    let reading = Workload::reading(workload.bytes.min(MEMORY_BYTES))?;
    let [fma, int8] = [Arithmetic::F32, Arithmetic::Int8].map(|arithmetic| Workload::peak(engine, arithmetic));
    let mut contenders = [workload, fma, int8, reading].map(|workload| (workload, Times::default()));
    for _ in 0..rounds {
        contenders.iter_mut().try_for_each(|(workload, times)| times.take_turn(engine, workload))?;
    }
    let [gflops, fma_peak_gflops, int8_peak_gops, _] =
        contenders.each_ref().map(|(work, times)| work.flops as f64 / times.best() / 1e9);
    let [gb_per_second, .., read_gb_per_second] =
        contenders.each_ref().map(|(work, times)| work.bytes as f64 / times.best() / 1e9);
    let [(Workload { name, arithmetic, .. }, times), ..] = contenders;
    let mut measurement = Measurement {
        name,
        best_seconds: times.best(),
        median_seconds: times.median(),
        gflops,
        arithmetic,
        gb_per_second,
        read_gb_per_second,
        share_of_read_rate: gb_per_second / read_gb_per_second,
        ..Measurement::default()
    };
    measurement.set_peaks(fma_peak_gflops, int8_peak_gops);
    Ok(measurement)
}

/// In GB/s.
pub(crate) fn memory_read_rate(engine: &Engine, rounds: u16) -> Result<f64> {
    let (mut reading, mut times) = (Workload::reading(MEMORY_BYTES)?, Times::default());
    (0..rounds).try_for_each(|_| times.take_turn(engine, &mut reading))?;
    Ok(MEMORY_BYTES as f64 / times.best() / 1e9)
}

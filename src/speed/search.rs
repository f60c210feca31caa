//! Tries the values of one size at a time, for `tune` and `bench --sweep`.

use std::time::{Duration, Instant};

use clap::ValueEnum;

use super::{
    timing::{Gain, Times},
    workload::Workload,
};
use crate::{Engine, Result, exec::Sizes};

/// A sweep takes no new round after this long.
const SWEEP_TIME: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Size {
    ChunkSize,
    BlockSize,
}

impl Size {
    pub fn flag(self) -> &'static str {
        if self == Self::ChunkSize { "--chunk-size" } else { "--block-size" }
    }

    pub fn of(self, sizes: Sizes) -> usize {
        if self == Self::ChunkSize { sizes.chunk_size } else { sizes.block_size }
    }

    pub fn set(self, sizes: Sizes, value: usize) -> Sizes {
        match self {
            Self::ChunkSize => Sizes { chunk_size: value, ..sizes },
            Self::BlockSize => Sizes { block_size: value, ..sizes },
        }
    }

    /// Times each usual value, and then the fastest against the engine's own.
    pub fn sweep(self, engine: &Engine, workload: &mut Workload<'_>, rounds: u16) -> Result<Sweep> {
        let engine = engine.with_sizes(engine.tuned_for(workload.key).sizes());
        let (own, curve) = (self.of(engine.sizes()), self.curve(&engine, workload, rounds)?);
        let rival = engine.with_sizes(self.set(engine.sizes(), curve.fastest()));
        let gain = (curve.fastest() != own).then(|| Gain::measure(workload, [&engine, &rival])).transpose()?;
        let gain = gain.filter(|gain| gain.is_real());
        Ok(Sweep { advice: if gain.is_some() { curve.fastest() } else { own }, curve, gain })
    }

    /// The median seconds of `workload` with the engine's value and with each usual one, by value.
    pub(super) fn curve(self, engine: &Engine, workload: &mut Workload<'_>, rounds: u16) -> Result<Curve> {
        let usual = if self == Self::ChunkSize { [8, 16, 24, 32, 48, 64] } else { [48, 96, 144, 192, 288, 384] };
        let mut values = [&usual[..], &[self.of(engine.sizes())]].concat();
        values.sort_unstable();
        values.dedup();
        let (started, mut times) = (Instant::now(), values.iter().map(|_| Times::default()).collect::<Vec<_>>());
        for _ in (0..rounds).take_while(|&round| round == 0 || started.elapsed() < SWEEP_TIME) {
            for (&value, times) in values.iter().zip(&mut times) {
                times.take_turn(&engine.with_sizes(self.set(engine.sizes(), value)), workload)?;
            }
        }
        Ok(Curve(values.into_iter().zip(times.iter().map(Times::median)).collect()))
    }
}

pub(crate) struct Sweep {
    pub curve: Curve,
    /// The value to use.
    pub advice: usize,
    /// What that gains, unless it is the engine's own.
    pub gain: Option<Gain>,
}

/// Values of a size, with their seconds.
pub(crate) struct Curve(pub Vec<(usize, f64)>);

impl Curve {
    /// Noise favours whichever value it picks, so its gain must be measured again.
    pub fn fastest(&self) -> usize {
        self.0.iter().min_by(|a, b| a.1.total_cmp(&b.1)).expect("a sweep has values").0
    }
}

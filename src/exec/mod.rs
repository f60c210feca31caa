//! Where the arithmetic runs: the back end, the threads, the tuning values and scratch memory.

mod cpu;
mod engine;
#[cfg(feature = "cli")]
pub(crate) mod estimate;
mod interrupt;
mod loops;
pub(crate) mod memory;
mod precision;
mod scratch;
mod team;
mod tuning;

#[cfg(feature = "cli")]
pub(crate) use cpu::{DATA_CACHES, cpu_name};
pub use engine::{Engine, EngineBuilder};
pub(crate) use loops::{Exec, FLOPS_PER_VALUE, cut_into, runs_of_work};
pub use precision::Precision;
pub(crate) use scratch::Scratch;
pub use tuning::Tuning;
pub(crate) use tuning::{Sizes, TuningKey};

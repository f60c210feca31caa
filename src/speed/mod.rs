//! Measures workloads, as `linattn bench` and `linattn tune` do.

mod limits;
mod scaling;
mod search;
mod shape;
mod timing;
mod tune;
mod workload;

pub(crate) use limits::{Measurement, measure, memory_read_rate};
pub(crate) use scaling::{Scaling, meeting, scaling};
pub(crate) use search::{Size, Sweep};
pub(crate) use shape::Shape;
pub(crate) use tune::Search;
pub(crate) use workload::{Arithmetic, Workload};

//! The commands that measure: `bench` and `tune`.

mod bench;
mod scaling;
mod search;
mod shape;
mod sweep;
mod timing;
mod tune;
mod workload;

pub(super) use bench::{BenchArgs, bench};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
pub(super) use tune::{TuneArgs, tune};

/// One workload's part of a report, in both forms.
struct Section {
    text: String,
    json: serde_json::Value,
}

fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}").expect("a valid template");
    ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}

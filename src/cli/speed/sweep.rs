//! `bench --sweep`: the speed at each value of a size, and which to use.

use serde_json::json;

use super::{Section, search::Size, timing::Gain, workload::Workload};
use crate::{Engine, Result};

pub(super) fn sweep(engine: &Engine, workload: &mut Workload<'_>, size: Size, rounds: u16) -> Result<Section> {
    let engine = engine.with_sizes(engine.tuned_for(workload.key).sizes());
    let (own, curve) = (size.of(engine.sizes()), size.sweep(&engine, workload, rounds)?);
    let (fastest, flag) = (curve.fastest(), size.flag());
    let rival = engine.with_sizes(size.set(engine.sizes(), fastest));
    let gain = (fastest != own).then(|| Gain::measure(workload, [&engine, &rival])).transpose()?;
    let gain = gain.filter(|gain| gain.is_real());

    let gflops = |seconds: f64| workload.flops as f64 / seconds / 1e9;
    let mut lines = vec![workload.name.clone(), format!("{flag:>12} median ms GFLOP/s")];
    lines.extend(curve.0.iter().map(|&(value, took)| format!("{value:12}{:10.3}{:8.1}", took * 1e3, gflops(took))));
    lines.push(match gain {
        Some(gain) => format!("use {flag} {fastest}: it gains {gain}"),
        None => format!("keep {flag} {own}: no gain from another was confirmed"),
    });
    let points =
        curve.0.iter().map(|&(value, took)| json!({"value": value, "median_seconds": took, "gflops": gflops(took)}));
    let advice = if gain.is_some() { fastest } else { own };
    let json = json!({"name": workload.name, "curve": points.collect::<Vec<_>>(), "use": advice, "gain": gain});
    Ok(Section { text: lines.join("\n"), json })
}

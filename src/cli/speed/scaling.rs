//! `bench --estimate`: how a workload would scale to more cores than this machine has.

use serde_json::json;

use super::{Section, workload::Workload};
use crate::{
    Engine, Result,
    exec::simulation::{Estimate, estimate},
};

pub(super) fn scaling(engine: &Engine, workload: &mut Workload<'_>, threads: &[usize], rounds: u16) -> Result<Section> {
    let counts = [&[1], threads].concat();
    let mut best: Vec<Option<Estimate>> = vec![None; counts.len()];
    for _ in 0..=rounds {
        for (&threads, best) in counts.iter().zip(&mut best) {
            let (engine, mut outcome) = (engine.simulating(threads), Ok(()));
            let new = estimate(|| outcome = (workload.run)(&engine));
            outcome?;
            *best = best.filter(|best| best.span < new.span).or(Some(new));
        }
    }
    let best: Vec<_> = best.into_iter().flatten().collect();
    let mut lines = vec![workload.name.clone(), "threads   tasks  serial extra work speed-up of linear".into()];
    let mut rows = Vec::new();
    for (&threads, &Estimate { work, span, serial, tasks }) in counts.iter().zip(&best).skip(1) {
        let (speed_up, serial, extra) = (best[0].span / span, serial / work, work / best[0].work - 1.0);
        let [serial_share, extra_share, share] = [serial, extra, speed_up / threads as f64].map(|share| share * 100.0);
        lines.push(format!("{threads:7}{tasks:8}{serial_share:7.2}%{extra_share:10.0}%{speed_up:9.1}{share:9.0}%"));
        rows.push(json!({
            "threads": threads, "tasks": tasks, "serial_share": serial, "extra_work": extra, "speed_up": speed_up,
        }));
    }
    Ok(Section { text: lines.join("\n"), json: json!({"name": workload.name, "estimates": rows}) })
}

//! Compares workloads on a noisy machine: they take turns, so that a slow spell hits all of them.

use std::{
    fmt::Display,
    time::{Duration, Instant},
};

use super::Workload;

const ROUNDS: usize = 31;
const TURN: Duration = Duration::from_millis(60);

/// The fastest run of a turn, in seconds.
fn turn(workload: &mut Workload) -> f64 {
    let (started, mut fastest) = (Instant::now(), Duration::MAX);
    while started.elapsed() < TURN {
        let run_started = Instant::now();
        (workload.run)();
        fastest = fastest.min(run_started.elapsed());
    }
    fastest.as_secs_f64()
}

/// Prints each row's best and median turn, with its speed as a share of the first row's.
pub fn print_table(title: &str, rows: impl IntoIterator<Item = (impl Display, Workload)>) {
    let mut rows: Vec<_> = rows.into_iter().map(|(name, workload)| (name, workload, Vec::new())).collect();
    for _ in 0..ROUNDS {
        rows.iter_mut().for_each(|(_, workload, times)| times.push(turn(workload)));
    }
    rows.iter_mut().for_each(|(_, _, times)| times.sort_by(f64::total_cmp));

    println!("\n| {title} | best ms | GFLOP/s | share | median ms | GFLOP/s | share |\n|---|--:|--:|--:|--:|--:|--:|");
    let rate = |row: usize, rank: usize| rows[row].1.flops as f64 / rows[row].2[rank] / 1e9;
    for (row, (name, _, times)) in rows.iter().enumerate() {
        let [best, median] = [0, ROUNDS / 2].map(|rank| {
            let (milliseconds, share) = (times[rank] * 1e3, 100.0 * rate(row, rank) / rate(0, rank));
            let decimals = if milliseconds < 1.0 { 3 } else { 1 };
            format!("{milliseconds:.decimals$} | {:.0} | {share:.0}%", rate(row, rank))
        });
        println!("| {name} | {best} | {median} |");
    }
}

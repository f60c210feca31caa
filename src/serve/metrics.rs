//! Counters, in Prometheus' text format.

use std::{collections::BTreeMap, fmt::Write};

use crate::api::Load;

/// `responses` are by status.
pub(super) fn render(responses: &BTreeMap<u16, u64>, load: Load) -> String {
    let mut text = String::new();
    let mut add = |name: &str, kind: &str, help: &str, samples: &[(String, f64)]| {
        _ = writeln!(text, "# HELP linattn_{name} {help}\n# TYPE linattn_{name} {kind}");
        samples.iter().for_each(|(suffix, value)| _ = writeln!(text, "linattn_{name}{suffix} {value}"));
    };
    let responses = responses.iter().map(|(status, &count)| (format!("{{status=\"{status}\"}}"), count as f64));
    add("responses_total", "counter", "Responses, by their status.", &responses.collect::<Vec<_>>());
    for (name, kind, help, value) in [
        ("prompt_tokens_total", "counter", "Tokens in the prompts of finished generations.", load.usage.prompt),
        ("cached_tokens_total", "counter", "Those of them that came from the cache.", load.usage.cached),
        (
            "read_tokens_total",
            "counter",
            "Tokens of prompts that were read, also ahead of time.",
            load.prompt_tokens_read,
        ),
        ("generated_tokens_total", "counter", "Tokens of finished generations.", load.usage.generated),
        ("jobs_running", "gauge", "Jobs that the model is working on.", load.running),
        ("jobs_waiting", "gauge", "Jobs in the queue.", load.waiting),
        ("cache_bytes", "gauge", "Memory that the snapshots take.", load.cache_bytes as usize),
    ] {
        add(name, kind, help, &[(String::new(), value as f64)]);
    }
    let samples = [("_sum".into(), load.first_token_seconds), ("_count".into(), load.first_tokens as f64)];
    add("first_token_seconds", "summary", "The time from queueing a request to its first token.", &samples);
    text
}

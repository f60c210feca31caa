//! Counters, in Prometheus' text format.

use std::{collections::BTreeMap, fmt::Write};

use crate::Load;

#[derive(Default)]
pub(crate) struct Metrics {
    /// By status.
    pub responses: BTreeMap<u16, u64>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub first_tokens: usize,
    pub first_token_seconds: f64,
}

impl Metrics {
    pub fn render(&self, load: Load) -> String {
        let mut text = String::new();
        let mut add = |name: &str, kind: &str, help: &str, samples: &[(String, f64)]| {
            _ = writeln!(text, "# HELP linattn_{name} {help}\n# TYPE linattn_{name} {kind}");
            samples.iter().for_each(|(suffix, value)| _ = writeln!(text, "linattn_{name}{suffix} {value}"));
        };
        let responses =
            self.responses.iter().map(|(status, &count)| (format!("{{status=\"{status}\"}}"), count as f64));
        add("responses_total", "counter", "Responses, by their status.", &responses.collect::<Vec<_>>());
        for (name, kind, help, value) in [
            ("prompt_tokens_total", "counter", "Tokens in the prompts of finished generations.", self.prompt_tokens),
            ("cached_tokens_total", "counter", "Those of them that came from the cache.", self.cached_tokens),
            ("generated_tokens_total", "counter", "Tokens of finished generations.", self.generated_tokens),
            ("jobs_running", "gauge", "Jobs that the model is working on.", load.running),
            ("jobs_waiting", "gauge", "Jobs in the queue.", load.waiting),
            ("cache_bytes", "gauge", "Memory that the snapshots take.", load.cache_bytes as usize),
        ] {
            add(name, kind, help, &[(String::new(), value as f64)]);
        }
        let samples = [("_sum".into(), self.first_token_seconds), ("_count".into(), self.first_tokens as f64)];
        add("first_token_seconds", "summary", "The time from queueing a request to its first token.", &samples);
        text
    }
}

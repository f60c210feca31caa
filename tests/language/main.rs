//! flash-linear-attention's language models.

mod checkpoint;
#[path = "../common/mod.rs"]
mod common;
mod configs;
mod loading;
mod outputs;
mod streams;

use checkpoint::{Checkpoint, MODEL_TYPES};
use linattn::{LanguageModel, Output};
use serde_json::json;

const OUTPUTS: [Output; 4] = [Output::Logits, Output::LastLogits, Output::Hidden, Output::LogLikelihoods];

/// One model of each architecture.
fn models() -> [LanguageModel; 4] {
    MODEL_TYPES.map(|model_type| Checkpoint::new(model_type, json!({})).load().unwrap())
}

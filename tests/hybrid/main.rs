//! Language models with softmax layers or experts, from folders and from GGUF files.
//!
//! The Python package's tests compare these architectures with transformers itself.

mod checkpoint;
#[path = "../common/mod.rs"]
mod common;
mod configs;
mod convert;
mod gguf;
mod outputs;
#[cfg(feature = "cli")]
mod program;
mod quantize;
mod streams;

use linattn::{Batch, Engine, LanguageModel, Output};

fn one_thread() -> Engine {
    Engine::builder().threads(1).build().unwrap()
}

fn logits(model: &LanguageModel, ids: &[u32]) -> Vec<f32> {
    model.forward(&one_thread(), Batch::new(ids, 1, ids.len()), Output::Logits).unwrap()
}

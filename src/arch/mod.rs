//! A file for each model type: its config and tensor names in, blocks out.
//!
//! A language model's architecture reads its fields into a [`Decoder`], and has a line in `model_types.rs`.

mod attention;
mod bamba;
mod config;
mod decoder;
mod draft;
mod falcon_h1;
mod feed_forward;
mod fields;
mod fingerprint;
mod fla;
mod forms;
mod gguf;
mod granite;
mod harmless;
mod head;
mod jamba;
mod json;
mod language;
mod latent;
mod lfm;
mod lfm3;
mod linattn;
mod llama;
mod mamba;
mod mamba2;
mod model_types;
mod nemotron_h;
mod ngrams;
mod olmo_hybrid;
mod parts;
mod quantized;
mod qwen3_5;
mod qwen4_exp;
mod rope;

pub use config::{BlockConfig, Config, MlpKind, NormKind};
use decoder::{Adjustments, Blocks, Decoder};
use fields::{Fields, Size};
pub use head::{Classifier, Labelled};
pub(crate) use language::{LanguageConfig, LanguageParts};
pub(crate) use parts::Parts;

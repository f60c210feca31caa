//! A file for each model type: its config and tensor names in, blocks out.
//!
//! A language model's architecture reads its fields into a [`Decoder`], and has a line in [`ARCHITECTURES`].

mod attention;
mod config;
mod decoder;
mod feed_forward;
mod fields;
mod fla;
mod gguf;
mod granite;
mod linattn;
mod llama;
mod mamba2;
mod nemotron_h;
mod olmo_hybrid;
mod qwen3_5;
mod rope;

pub use config::{BlockConfig, Config, MlpKind, NormKind};
use decoder::{Adjustments, Blocks, Decoder};
pub(crate) use decoder::{LanguageConfig, LanguageParts};
use fields::Fields;
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    Error, Result,
    json::without_infinities,
    nn::{
        Block,
        ends::{InputEnd, OutputEnd},
    },
    weights::Summary,
};

type Read = fn(&mut Fields) -> Result<Decoder>;

/// Each `model_type` of a language model.
const ARCHITECTURES: &[(&str, Read)] = &[
    ("linear_attn", fla::linear_attn::read),
    ("gla", fla::gla::read),
    ("delta_net", fla::delta_net::read),
    ("gated_deltanet", fla::gated_deltanet::read),
    ("kda", fla::kda::read),
    ("retnet", fla::retnet::read),
    ("rwkv7", fla::rwkv7::read),
    ("qwen3_5", qwen3_5::read_dense),
    ("qwen3_5_text", qwen3_5::read_dense),
    ("qwen3_5_moe", qwen3_5::read_moe),
    ("qwen3_5_moe_text", qwen3_5::read_moe),
    ("qwen3_next", qwen3_5::read_next),
    ("mamba2", mamba2::read),
    ("granitemoehybrid", granite::read),
    ("nemotron_h", nemotron_h::read),
    ("olmo_hybrid", olmo_hybrid::read),
    ("llama", llama::read),
];

/// What every kind of model is made of.
pub(crate) struct Parts {
    pub model_type: &'static str,
    pub input: InputEnd,
    /// At least one.
    pub blocks: Vec<Block>,
    pub output: OutputEnd,
    /// The most tokens that a stream may have.
    pub context_length: Option<u64>,
    pub summary: Summary,
}

/// The fields that decide how to read the others.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Kind {
    model_type: String,
    format_version: Option<u64>,
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    let text = without_infinities(text.trim_start_matches('\u{feff}'));
    let mut json = serde_json::Deserializer::from_str(&text);
    let parsed = serde_path_to_error::deserialize(&mut json).map_err(|error| config_error("", error))?;
    json.end().map_err(|error| Error::format(format!("not a valid config: {error}")))?;
    Ok(parsed)
}

/// An error in or under the field `name`, or anywhere in the config if that is empty.
fn config_error(name: &str, error: serde_path_to_error::Error<serde_json::Error>) -> Error {
    let inner = (error.path().iter().len() > 0 && error.inner().is_data()).then(|| error.path().to_string());
    let field = [name, inner.as_deref().unwrap_or_default()].join(".").replace(".[", "[");
    Error::format(match field.trim_matches('.') {
        "" => format!("not a valid config: {}", error.inner()),
        field => format!("not a valid config: {field}: {}", error.inner()),
    })
}

/// The error for a type that is unknown, or that the other kind of model loads.
fn wrong_model_type(found: &str) -> Error {
    let language_models: Vec<_> = ARCHITECTURES.iter().map(|&(model_type, _)| model_type).collect();
    Error::format(match found {
        "linattn" => format!("model_type {found:?} is not a language model; expected one of {language_models:?}"),
        _ if language_models.contains(&found) => {
            format!("model_type {found:?} is a language model, which takes token ids; load it as a LanguageModel")
        }
        _ => format!("model_type {found:?} is not supported; expected \"linattn\" or one of {language_models:?}"),
    })
}

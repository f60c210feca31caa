//! Which architecture reads which `model_type`.

use super::{
    Config, Decoder, Fields, bamba, falcon_h1, fla, granite, jamba,
    json::{Kind, parse},
    latent, lfm, lfm3, llama, mamba, mamba2, nemotron_h, olmo_hybrid, qwen3_5, qwen4_exp,
};
use crate::{Error, Result};

type Read = fn(&mut Fields) -> Result<Decoder>;

/// Each `model_type` of a language model.
pub(super) const ARCHITECTURES: &[(&str, Read)] = &[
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
    ("lfm2", lfm::read_dense),
    ("lfm2_moe", lfm::read_moe),
    ("lfm3", lfm3::read),
    ("mamba", mamba::read),
    ("falcon_mamba", mamba::read_falcon),
    ("jamba", jamba::read),
    ("qwen4_exp", qwen4_exp::read),
    ("qwen4_exp_text", qwen4_exp::read),
    ("kimi_linear", latent::kimi_linear::read),
    ("bailing_hybrid", latent::bailing_hybrid::read),
    ("glm5_next", latent::glm5_next::read),
    ("glm5_next_text", latent::glm5_next::read),
    ("mamba2", mamba2::read),
    ("bamba", bamba::read),
    ("falcon_h1", falcon_h1::read),
    ("granitemoehybrid", granite::read),
    ("nemotron_h", nemotron_h::read),
    ("olmo_hybrid", olmo_hybrid::read),
    ("llama", llama::read),
];

/// The error for a type that is unknown, or that the other kind of model loads.
pub(super) fn wrong_model_type(found: &str) -> Error {
    let language_models: Vec<_> = ARCHITECTURES.iter().map(|&(model_type, _)| model_type).collect();
    Error::format(match found {
        "linattn" => format!("model_type {found:?} is not a language model; expected one of {language_models:?}"),
        _ if language_models.contains(&found) => {
            format!("model_type {found:?} is a language model, which takes token ids; load it as a LanguageModel")
        }
        _ => format!("model_type {found:?} is not supported; expected \"linattn\" or one of {language_models:?}"),
    })
}

impl Config {
    /// Parses and checks the text of a `config.json`. An unknown field is an error.
    pub fn from_json(text: &str) -> Result<Self> {
        let Kind { model_type, format_version } = parse(text)?;
        if model_type != "linattn" {
            return Err(wrong_model_type(&model_type));
        }
        Self::from_own_json(text, format_version)
    }
}

//! How an embedding model's makers turn a text into a vector: sentence-transformers' files, or a GGUF file's key.

use std::path::Path;

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_128;

use super::{Pooling, tokenizer::Settings};
use crate::{
    Error, Result,
    error::in_file,
    weights::{
        gguf::Metadata,
        modules::{MODULES, Module, SETTINGS},
    },
};

/// sentence-transformers' name for each pooling, and its flag in older files, after `pooling_mode_`.
const MODES: [(&str, &str, Option<Pooling>); 6] = [
    ("cls", "cls_token", Some(Pooling::First)),
    ("max", "max_tokens", Some(Pooling::Max)),
    ("mean", "mean_tokens", Some(Pooling::Mean)),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", None),
    ("weightedmean", "weightedmean_tokens", None),
    ("lasttoken", "lasttoken", Some(Pooling::Last)),
];

/// What cannot be done is kept as its reason, and refused only when a text is embedded: the model may have other uses.
#[derive(PartialEq)]
pub(crate) struct EmbeddingRecipe {
    /// The caller may name another.
    pub pooling: Result<Pooling, String>,
    /// Whether a vector is scaled to a length of 1.
    pub normalize: bool,
    /// What goes before every text.
    pub prompt: String,
    /// Where a text is cut, with its start and end tokens.
    pub max_tokens: Option<usize>,
    pub unsupported: Option<String>,
}

impl Default for EmbeddingRecipe {
    fn default() -> Self {
        Self {
            pooling: Ok(Pooling::Mean),
            normalize: false,
            prompt: String::new(),
            max_tokens: None,
            unsupported: None,
        }
    }
}

impl EmbeddingRecipe {
    /// It is 0 for a model that declares nothing. Stored files hold it, so it must never change.
    pub fn fingerprint(&self, appended: &[u32]) -> u128 {
        let pooling = MODES.iter().position(|(.., pooling)| *pooling == self.pooling.clone().ok());
        let all = json!([pooling, self.normalize, self.prompt, self.max_tokens, appended]);
        if *self == Self::default() && appended.is_empty() { 0 } else { xxh3_128(all.to_string().as_bytes()) }
    }

    pub fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let key = format!("{}.pooling_type", metadata.require::<String>("general.architecture")?);
        let pooling = match metadata.get::<usize>(&key)? {
            None | Some(0 | 1) => Ok(Pooling::Mean),
            Some(2) => Ok(Pooling::First),
            Some(3) => Ok(Pooling::Last),
            Some(other) => Err(unknown_pooling(&format!("{key} {other}"))),
        };
        Ok(Self { pooling, ..Self::default() })
    }

    /// From the `modules.json` at `list`, if there is one.
    pub fn from_modules(list: &Path) -> Self {
        let read = if list.exists() { in_file(list, || Self::read(list)) } else { Ok(Self::default()) };
        read.unwrap_or_else(|error| Self { unsupported: Some(error.to_string()), ..Self::default() })
    }

    fn read(list: &Path) -> Result<Self> {
        let modules = Module::list(list)?;
        let kinds: Vec<_> = modules.iter().map(|module| module.kind().unwrap_or(&module.class)).collect();
        let (["Transformer", "Pooling"] | ["Transformer", "Pooling", "Normalize"]) = kinds[..] else {
            return Err(unsupported(&format!("the sequence of modules {kinds:?}")));
        };
        let [transformer, whole] = SETTINGS.map(|name| Settings::read(&list.with_file_name(name)));
        let (transformer, whole) = (transformer?, whole?);
        let pooling = Settings::read(&list.with_file_name(modules[1].config()))?;
        if !pooling.exists() {
            return Err(Error::format(format!("{MODULES} needs {}, which is missing", modules[1].config())));
        }
        let prompt = match whole.get("default_prompt_name", "a name", Value::as_str)? {
            Some(name) => {
                whole.get("prompts", "an object with the default prompt", |prompts| prompts[name].as_str())?
            }
            None => None,
        };
        let is_set = |value: &Value| !value.is_null() && value.as_object().is_none_or(|fields| !fields.is_empty());
        for (field, is_refused) in [
            ("do_lower_case", transformer.field("do_lower_case") == true),
            ("processing_kwargs", is_set(transformer.field("processing_kwargs"))),
            ("modality_config with messages", is_set(&transformer.field("modality_config")["message"])),
            ("truncate_dim", is_set(whole.field("truncate_dim"))),
            (
                "include_prompt: false",
                prompt.is_some_and(|it| !it.is_empty()) && pooling.field("include_prompt") == false,
            ),
        ] {
            if is_refused {
                return Err(unsupported(field));
            }
        }
        let positive = |value: &Value| value.as_u64().filter(|&tokens| tokens > 0)?.try_into().ok();
        Ok(Self {
            pooling: declared_pooling(&pooling),
            normalize: kinds.len() == 3,
            prompt: prompt.unwrap_or_default().into(),
            max_tokens: transformer.get("max_seq_length", "a number of tokens", positive)?,
            unsupported: None,
        })
    }
}

fn declared_pooling(config: &Settings) -> Result<Pooling, String> {
    let flagged = MODES.iter().filter(|(_, flag, _)| config.field(&format!("pooling_mode_{flag}")) == true);
    let modes = match config.field("pooling_mode") {
        Value::Null => flagged.map(|&(name, ..)| name.into()).collect(),
        Value::Array(modes) => modes.clone(),
        mode => vec![mode.clone()],
    };
    let pooling = match &modes[..] {
        [] => Some(Pooling::Mean),
        [mode] => MODES.iter().find(|(name, ..)| mode == name).and_then(|&(.., pooling)| pooling),
        _ => None,
    };
    pooling.ok_or_else(|| unknown_pooling(&Value::from(modes).to_string()))
}

fn unknown_pooling(declared: &str) -> String {
    format!("the model declares the pooling {declared}, which is not supported; name another to use in its place")
}

fn unsupported(what: &str) -> Error {
    Error::format(format!("{what} is not supported for embedding"))
}

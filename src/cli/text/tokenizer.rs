//! Pairs the model with its tokenizer, and says for `info` which tokens start and end a text.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};

#[cfg(feature = "hub")]
use crate::model::outline::Form;
use crate::{
    LanguageModel, Result,
    cli::{
        args::EngineArgs,
        model_args::{ModelArgs, show_warnings},
    },
    text::{TextLoader, TextModel},
};

#[derive(Args)]
pub(in crate::cli) struct TokenizerArgs {
    /// Use this tokenizer.json, or the tokenizer of this folder or GGUF file, in place of the model's
    #[arg(long, value_name = "PATH", requires = "model")]
    tokenizer: Option<PathBuf>,
}

impl TokenizerArgs {
    pub fn load(&self, model: &ModelArgs) -> Result<TextModel> {
        match self.model_path(model)? {
            Some(path) => self.loader().weights(model.loader()).load(path).inspect(|text| show_warnings(text.model())),
            None => built_in_model(),
        }
    }

    /// The files that a command reads its model, its tokenizer and its tuning from.
    pub(super) fn inputs(&self, model: &ModelArgs, engine: &EngineArgs) -> Result<Vec<PathBuf>> {
        let tokenizer = self.model_path(model)?.map(|path| self.loader().files(&path)).unwrap_or_default();
        Ok(model.files()?.into_iter().chain(tokenizer).chain(engine.tuning.clone()).collect())
    }

    pub fn facts(&self, args: &ModelArgs, model: &LanguageModel) -> Result<TokenFacts> {
        let path = self.model_path(args);
        self.facts_of(path.and_then(|path| self.loader().load_for(model.clone(), path.unwrap_or_default())))
    }

    /// The same for a model whose weights are not there. `path` has its small files.
    #[cfg(feature = "hub")]
    pub fn facts_of_outline(
        &self,
        args: &ModelArgs,
        model: &LanguageModel,
        path: &std::path::Path,
        form: &Form,
    ) -> Result<TokenFacts> {
        self.facts_of(match form {
            Form::Gguf(metadata) => self.loader().load_for_header(model.clone(), path, metadata),
            Form::Folder { .. } => {
                args.outline(!self.is_given()).and_then(|_| self.loader().load_for(model.clone(), path))
            }
        })
    }

    /// A model without a tokenizer still runs on ids, so only one that was asked for must load.
    fn facts_of(&self, text: Result<TextModel>) -> Result<TokenFacts> {
        match text {
            Err(error) if self.is_given() => Err(error),
            text => Ok(TokenFacts(text)),
        }
    }

    pub(super) fn is_given(&self) -> bool {
        self.tokenizer.is_some()
    }

    fn model_path(&self, model: &ModelArgs) -> Result<Option<PathBuf>> {
        model.path_with_tokenizer(self.tokenizer.is_none())
    }

    fn loader(&self) -> TextLoader {
        self.tokenizer.iter().fold(TextLoader::new(), TextLoader::tokenizer)
    }
}

fn built_in_model() -> Result<TextModel> {
    let config = include_str!("../../../models/kjv-bytes/config.json");
    let model = LanguageModel::from_bytes(config, include_bytes!("../../../models/kjv-bytes/model.safetensors"))?;
    TextModel::new(model, include_str!("../../../models/kjv-bytes/tokenizer.json"))
}

pub(in crate::cli) struct TokenFacts(Result<TextModel>);

impl TokenFacts {
    pub fn rows(&self) -> Vec<(&'static str, String)> {
        let text = match &self.0 {
            Ok(text) => text,
            Err(error) => {
                return vec![("tokenizer", format!("none ({})", error.to_string().replace(char::is_control, " ")))];
            }
        };
        let token = |&id: &u32| text.spelling(id).map_or(id.to_string(), |spelling| format!("{id} {spelling:?}"));
        let rows = [("start", &text.tokens.start), ("end", &text.tokens.end)].map(|(label, choice)| {
            let tokens: Vec<_> = choice.ids.iter().map(token).collect();
            let tokens = if tokens.is_empty() { "no token".into() } else { tokens.join(", ") };
            (label, format!("{tokens}, from {}", choice.source))
        });
        rows.into()
    }

    /// Adds fields to the object `model`.
    pub fn add_to(&self, model: &mut Value) {
        match &self.0 {
            Ok(text) => {
                for (field, choice) in [("start_tokens", &text.tokens.start), ("end_tokens", &text.tokens.end)] {
                    let spellings: Vec<_> = choice.ids.iter().map(|&id| text.spelling(id)).collect();
                    model[field] = json!({"ids": choice.ids, "tokens": spellings, "source": choice.source});
                }
            }
            Err(error) => model["tokenizer_error"] = error.to_string().into(),
        }
    }
}

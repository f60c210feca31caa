//! Pairs the model with its tokenizer, and says for `info` which tokens start and end a text.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};

use crate::{
    LanguageModel, Result,
    cli::{
        BuiltIn,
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
    pub fn load(&self, model: &ModelArgs, (config, weights, tokenizer): BuiltIn) -> Result<TextModel> {
        match self.model_path(model)? {
            Some(path) => self.loader().weights(model.loader()).load(path).inspect(|text| show_warnings(text.model())),
            None => TextModel::new(LanguageModel::from_bytes(config, weights)?, tokenizer),
        }
    }

    /// The files that a command reads its model, its tokenizer and its tuning from.
    pub(super) fn inputs(&self, model: &ModelArgs, engine: &EngineArgs) -> Result<Vec<PathBuf>> {
        let tokenizer = self.model_path(model)?.map(|path| self.loader().files(&path)).unwrap_or_default();
        Ok(model.files()?.into_iter().chain(tokenizer).chain(engine.tuning.clone()).collect())
    }

    /// A model without a tokenizer still runs on ids, so only one that was asked for must load.
    pub fn facts(&self, args: &ModelArgs, model: &LanguageModel) -> Result<TokenFacts> {
        let text =
            self.model_path(args).and_then(|path| self.loader().load_for(model.clone(), path.unwrap_or_default()));
        match text {
            Err(error) if self.tokenizer.is_some() => Err(error),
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

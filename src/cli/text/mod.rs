//! The commands that read and write text: `score` and `generate`.

mod documents;
mod generate;
mod score;

pub(super) use generate::{GenerateArgs, generate};
pub(super) use score::{ScoreArgs, score};

use super::{BuiltIn, model_args::ModelArgs};
use crate::{LanguageModel, Result, text::TextModel};

fn load(args: &ModelArgs, (config, weights, tokenizer): BuiltIn) -> Result<TextModel> {
    match args.path_with_tokenizer(true)? {
        Some(path) => TextModel::with_tokenizer_at(args.loader().load_language_model(&path)?, &path),
        None => TextModel::new(LanguageModel::from_bytes(config, weights)?, tokenizer),
    }
}

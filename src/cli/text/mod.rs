//! The commands that read and write text: `score` and `generate`.

mod documents;
mod generate;
mod json_lines;
mod score;
mod tokenizer;

pub(super) use generate::{GenerateArgs, generate};
pub(super) use score::{ScoreArgs, score};
pub(super) use tokenizer::{TokenFacts, TokenizerArgs};

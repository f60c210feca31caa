//! The commands that read and write text: `score`, `embed`, `generate` and `chat`.

mod chat;
mod documents;
mod embed;
mod generate;
mod job;
mod json_lines;
mod results;
mod sampling;
mod score;
mod table;
mod tokenizer;

pub(super) use chat::{ChatArgs, chat};
pub(super) use embed::{EmbedArgs, embed};
pub(super) use generate::{GenerateArgs, generate};
pub(super) use score::{ScoreArgs, score};
pub(super) use tokenizer::{TokenFacts, TokenizerArgs};

//! The commands that read and write text.

mod chat;
mod generate;
mod job;
mod sampling;
mod tasks;
mod tokenizer;

pub(super) use chat::{ChatArgs, chat};
pub(super) use generate::{GenerateArgs, generate};
pub(super) use tasks::{ClassifyArgs, EmbedArgs, ScoreArgs, classify, embed, score};
pub(super) use tokenizer::{TokenFacts, TokenizerArgs};

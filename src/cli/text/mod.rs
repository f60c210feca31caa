//! The commands that read and write text.

#[cfg(feature = "api")]
mod batch;
mod chat;
mod generate;
mod job;
mod rates;
mod sampling;
mod tasks;
mod tokenizer;

#[cfg(feature = "api")]
pub(super) use batch::{BatchArgs, batch};
pub(super) use chat::{ChatArgs, chat};
pub(super) use generate::{GenerateArgs, generate};
#[cfg(feature = "serve")]
pub(super) use sampling::DraftArgs;
pub(super) use tasks::{ClassifyArgs, EmbedArgs, ScoreArgs, classify, embed, score};
pub(super) use tokenizer::{TokenFacts, TokenizerArgs};

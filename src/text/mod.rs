//! Text in and out of language models (feature `text`), and models by their Hugging Face names (feature `hub`).

#[cfg(feature = "text")]
mod generation;
#[cfg(feature = "hub")]
mod hub;
#[cfg(feature = "text")]
mod model;
#[cfg(feature = "text")]
mod sampling;
#[cfg(feature = "text")]
mod score;

#[cfg(all(feature = "hub", feature = "cli"))]
pub(crate) use hub::{Needs, locate_files};
#[cfg(feature = "hub")]
pub use hub::{locate, locate_with_tokenizer};

#[cfg(feature = "text")]
pub use self::{generation::Generation, model::TextModel, sampling::Sampling, score::Score};

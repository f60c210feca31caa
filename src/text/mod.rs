//! Text in and out of language models (feature `text`), and models by their Hugging Face names (feature `hub`).

#[cfg(feature = "text")]
mod generation;
#[cfg(feature = "text")]
mod json;
#[cfg(feature = "text")]
mod loader;
#[cfg(feature = "text")]
mod model;
#[cfg(feature = "text")]
mod sampling;
#[cfg(feature = "text")]
mod score;
#[cfg(feature = "text")]
mod tokenizer;
#[cfg(feature = "text")]
mod tokens;

#[cfg(feature = "hub")]
pub use crate::hub::{locate, locate_with_tokenizer};

#[cfg(feature = "text")]
pub use self::{
    generation::Generation,
    loader::TextLoader,
    model::{EncodeOptions, TextModel},
    sampling::Sampling,
    score::Score,
};
#[cfg(all(feature = "text", feature = "cli"))]
pub(crate) use self::{json::without_non_finite, model::check_no_nul};

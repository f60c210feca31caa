//! Text in and out of language models.

#[cfg(feature = "hub")]
mod hub;

#[cfg(all(feature = "hub", feature = "cli"))]
pub(crate) use hub::{Needs, locate_files};
#[cfg(feature = "hub")]
pub use hub::{locate, locate_with_tokenizer};

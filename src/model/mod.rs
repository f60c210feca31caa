//! Whole models, the states of their streams, and the scheduler that takes a batch through them.

mod batch;
mod language;
mod loader;
mod predict;
mod reference;
mod schedule;
mod stack;
mod state;
mod state_file;
mod state_methods;
mod vector;
mod whole;

pub use batch::Batch;
pub use language::{LanguageModel, Output};
pub use loader::Loader;
#[cfg(feature = "cli")]
pub(crate) use loader::model_files;
#[cfg(feature = "cli")]
pub(crate) use reference::ReferenceState;
pub(crate) use stack::Stack;
pub use state::State;
#[cfg(feature = "cli")]
pub(crate) use state::index_ids;
#[cfg(feature = "cli")]
pub(crate) use state_file::{StateReader, StateWriter};
pub use vector::Model;

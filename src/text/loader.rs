//! Finds a model's tokenizer, and builds it while the weights load.

use std::{
    io, panic,
    path::{Path, PathBuf},
    thread,
};

use super::{
    TextModel,
    tokenizer::{Settings, Tokenizer},
    tokens::GENERATION_CONFIG,
};
use crate::{LanguageModel, Loader, Result, error::in_file, weights::gguf::is_gguf};

/// Loads a [`TextModel`] whose tokenizer is elsewhere, or whose weights need a [`Loader`]'s options.
///
/// ```no_run
/// use linattn::text::TextLoader;
///
/// let model = TextLoader::new().tokenizer("mistral/tokenizer.json").load("checkpoint-2000")?;
/// # Ok::<(), linattn::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TextLoader {
    weights: Loader,
    tokenizer: Option<PathBuf>,
}

impl TextLoader {
    /// Loads as [`TextModel::load`] does.
    pub fn new() -> Self {
        Self::default()
    }

    /// Loads the weights with this.
    pub fn weights(self, weights: Loader) -> Self {
        Self { weights, ..self }
    }

    /// Takes the tokenizer from this `tokenizer.json`, RWKV vocabulary, folder or GGUF file, in place of the model's own.
    pub fn tokenizer(self, path: impl Into<PathBuf>) -> Self {
        Self { tokenizer: Some(path.into()), ..self }
    }

    /// Loads the model at `path` and its tokenizer.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<TextModel> {
        let path = path.as_ref();
        thread::scope(|scope| {
            let tokenizer = thread::Builder::new().spawn_scoped(scope, || self.load_tokenizer(path))?;
            let model = self.weights.load_language_model(path)?;
            let tokenizer = tokenizer.join().unwrap_or_else(|panic| panic::resume_unwind(panic))?;
            TextModel::from_parts(model, &generation_config(path)?, tokenizer)
        })
    }

    /// Loads only the tokenizer, for a `model` that was loaded from `path`.
    pub fn load_for(&self, model: LanguageModel, path: impl AsRef<Path>) -> Result<TextModel> {
        let tokenizer = self.load_tokenizer(path.as_ref())?;
        TextModel::from_parts(model, &generation_config(path.as_ref())?, tokenizer)
    }

    /// The files besides the weights and their config that loading `path` may read.
    #[cfg(feature = "cli")]
    pub(crate) fn files(&self, path: &Path) -> Vec<PathBuf> {
        Tokenizer::files(&self.tokenizer_path(path)).into_iter().chain([beside(path, GENERATION_CONFIG)]).collect()
    }

    fn load_tokenizer(&self, model: &Path) -> Result<Tokenizer> {
        let path = self.tokenizer_path(model);
        if self.tokenizer.is_none() && matches!(path.try_exists(), Ok(false)) {
            let advice =
                "there is no such file; name the model's tokenizer with --tokenizer, or `tokenizer` in a program";
            return in_file(&path, || Err(io::Error::new(io::ErrorKind::NotFound, advice).into()));
        }
        Tokenizer::load(&path)
    }

    fn tokenizer_path(&self, model: &Path) -> PathBuf {
        let own = || if is_gguf(model) { model.into() } else { Tokenizer::file_in(&beside(model, "")) };
        self.tokenizer.clone().unwrap_or_else(own)
    }
}

/// `model` is a folder, or any file in one.
fn beside(model: &Path, name: &str) -> PathBuf {
    if model.is_dir() { model.join(name) } else { model.with_file_name(name) }
}

/// A GGUF file stands alone: what lies beside it may be another model's.
fn generation_config(model: &Path) -> Result<Settings> {
    if is_gguf(model) { Ok(Settings::default()) } else { Settings::read(&beside(model, GENERATION_CONFIG)) }
}

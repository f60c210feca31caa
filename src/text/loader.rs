//! Finds a model's tokenizer, and builds it while the weights load.

use std::{
    io,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value};

use super::{
    TextModel,
    embedding_recipe::EmbeddingRecipe,
    tokenizer::{Settings, Tokenizer},
    tokens::GENERATION_CONFIG,
};
use crate::{
    LanguageModel, Loader, Result,
    error::in_file,
    weights::{
        gguf::{Gguf, Metadata, is_gguf},
        modules::MODULES,
    },
};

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
        let (model, files) = self.weights.load_language_model_and(path, || self.read_files(path))?;
        files?.pair_with(model)
    }

    /// Loads only the tokenizer, for a `model` that was loaded from `path`.
    pub fn load_for(&self, model: LanguageModel, path: impl AsRef<Path>) -> Result<TextModel> {
        self.read_files(path.as_ref())?.pair_with(model)
    }

    /// The same for a GGUF file of which there is only the header.
    #[cfg(all(feature = "cli", feature = "hub"))]
    pub(crate) fn load_for_header(&self, model: LanguageModel, path: &Path, metadata: &Metadata) -> Result<TextModel> {
        self.read_header(path, metadata)?.pair_with(model)
    }

    /// The files besides the weights and their config that loading `path` may read.
    #[cfg(feature = "cli")]
    pub(crate) fn files(&self, path: &Path) -> Vec<PathBuf> {
        Tokenizer::files(&self.tokenizer_path(path))
            .into_iter()
            .chain([find(path, |folder| folder.join(GENERATION_CONFIG))])
            .collect()
    }

    fn read_files(&self, model: &Path) -> Result<TextFiles> {
        if !is_gguf(model) {
            return Ok(TextFiles {
                tokenizer: self.load_tokenizer(model)?,
                generation: Settings::read(&find(model, |folder| folder.join(GENERATION_CONFIG)))?,
                embedding: EmbeddingRecipe::from_modules(&find(model, |folder| folder.join(MODULES))),
            });
        }
        // A GGUF file stands alone: what lies beside it may be another model's.
        in_file(model, || self.read_header(model, &Gguf::open(model)?.metadata))
    }

    fn read_header(&self, model: &Path, metadata: &Metadata) -> Result<TextFiles> {
        let tokenizer = self.tokenizer.as_deref().map_or_else(|| Tokenizer::from_gguf(metadata), Tokenizer::load)?;
        let generation = Settings::new(model, recommended_sampling(metadata));
        Ok(TextFiles { tokenizer, generation, embedding: EmbeddingRecipe::from_gguf(metadata)? })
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
        let own = || if is_gguf(model) { model.into() } else { find(model, Tokenizer::file_in) };
        self.tokenizer.clone().unwrap_or_else(own)
    }
}

impl TextModel {
    /// [`LanguageModel::load`], and the tokenizer in the GGUF file or beside the weights. [`TextLoader`] has
    /// more options.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        TextLoader::new().load(path)
    }
}

/// What a model's files say about text.
struct TextFiles {
    tokenizer: Tokenizer,
    generation: Settings,
    embedding: EmbeddingRecipe,
}

impl TextFiles {
    fn pair_with(self, model: LanguageModel) -> Result<TextModel> {
        let mut text = TextModel::from_parts(model, &self.generation, self.tokenizer)?;
        text.embedding = self.embedding.into();
        Ok(text)
    }
}

/// The file that `pick` names in the model's folder. An adapter that lacks it has its base's.
fn find(model: &Path, pick: impl Fn(&Path) -> PathBuf) -> PathBuf {
    let own = pick(&if model.is_dir() { model.into() } else { model.with_file_name("") });
    let of_base = || Loader::folder_with_base(model).ok().map(|base| pick(&base.config.with_file_name("")));
    (!own.exists()).then(of_base).flatten().unwrap_or(own)
}

/// The settings of a GGUF file, as a generation config would have them.
fn recommended_sampling(metadata: &Metadata) -> Map<String, Value> {
    let field = |key: &str| {
        let name = match key.strip_prefix("general.sampling.")? {
            "temp" => "temperature",
            "penalty_repeat" => "repetition_penalty",
            same => same,
        };
        // What is no number is refused when it is used.
        let number = metadata.require::<f64>(key).ok().filter(|number| number.is_finite());
        Some((name.into(), number.map_or("no number".into(), Value::from)))
    };
    metadata.keys().filter_map(field).collect()
}

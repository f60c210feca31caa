//! Finds the config and the weights of a model folder.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::{Tensors, open, safetensors::PICKLE_ADVICE};
use crate::{Config, Error, Model, Result, error::in_file, limits};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";

/// Loads a model whose config is elsewhere, or that is one part of a larger file.
///
/// ```no_run
/// use linattn::{Config, Loader};
///
/// let model = Loader::new().config(Config::new(256, 8)).prefix("encoder.3.attn").load("big.safetensors")?;
/// # Ok::<(), linattn::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Loader {
    config: Option<Config>,
    prefix: String,
}

impl Loader {
    /// Loads as [`Model::load`] does.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses this config in place of the folder's.
    pub fn config(self, config: Config) -> Self {
        Self { config: Some(config), ..self }
    }

    /// Takes only the tensors whose names start with `prefix`, with or without its last dot.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Loads the folder that `path` names, or the one that holds the config or weights it names.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        let [config, weights] = model_files(path.as_ref())?;
        if let Some(pickle) = (!weights.exists()).then(|| pickle_beside(&weights)).flatten() {
            return in_file(&pickle, || Err(Error::format(PICKLE_ADVICE)));
        }
        let tensors = Tensors::open(weights)?;
        let config = self.config.clone().map_or_else(|| Config::load(config), Ok)?;
        Model::from_tensors(&config, &tensors, &self.prefix)
    }
}

/// The config and the weights that `path` stands for.
pub(crate) fn model_files(path: &Path) -> Result<[PathBuf; 2]> {
    Ok(if in_file(path, || Ok(path.metadata()?))?.is_dir() {
        [path.join(CONFIG), path.join(WEIGHTS)]
    } else if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        [path.into(), path.with_file_name(WEIGHTS)]
    } else {
        [path.with_file_name(CONFIG), path.into()]
    })
}

fn pickle_beside(weights: &Path) -> Option<PathBuf> {
    let files = weights.with_file_name(".").read_dir().ok()?.filter_map(|entry| Some(entry.ok()?.file_name()));
    let paths = files.map(|name| weights.with_file_name(name));
    paths
        .filter(|path| {
            path.extension().is_some_and(|end| ["pt", "pth", "bin", "ckpt"].iter().any(|known| end == *known))
        })
        .min()
}

impl Model {
    /// Loads a folder with `config.json` and `model.safetensors`. `path` may also name either file.
    /// [`Loader`] has more options.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Loader::new().load(path)
    }
}

impl Config {
    /// Reads a `config.json`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        in_file(path.as_ref(), || {
            let (file, len) = open(path.as_ref())?;
            limits::at_most("the config's size in bytes", len, limits::MAX_CONFIG_BYTES)?;
            Self::from_json(&io::read_to_string(file)?)
        })
    }
}

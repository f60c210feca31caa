//! Which of a repository's files make up a model.

use std::path::{Path, PathBuf};

use super::{
    error::{is_not_found, not_found},
    gguf,
    repository::Repository,
};
use crate::{
    Config, LanguageModel, Result,
    files::WORLD_VOCABULARY,
    weights::{
        folder::{CONFIG, INDEX, WEIGHTS},
        shard_names,
    },
};

const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_EXTRAS: [&str; 3] = ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

/// The files that are wanted besides the weights. A GGUF file has them all inside it.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    pub config: bool,
    pub tokenizer: bool,
}

/// The model's folder, or the first part of its GGUF file.
///
/// A file that a model may lack comes before the one that it accompanies. So a cache that has the weights, or the
/// tokenizer, has all that goes with them, even if the download was interrupted and the hub is then out of reach.
pub(super) fn fetch(repository: &mut Repository<'_>, needs: Needs) -> Result<PathBuf> {
    if repository.name.quantization.is_some() {
        let files = repository.listing()?;
        return fetch_gguf(repository, &files);
    }
    let weights = if repository.has(WEIGHTS)? {
        vec![WEIGHTS.into()]
    } else if let Some(index) = repository.get(INDEX)? {
        shard_names(&index)?
    } else {
        return fetch_without_safetensors(repository, needs);
    };
    if needs.config {
        check_type(&repository.require(CONFIG)?)?;
    }
    repository.get(GENERATION_CONFIG)?;
    if needs.tokenizer {
        TOKENIZER_EXTRAS.iter().try_for_each(|file| repository.get(file).map(drop))?;
        if repository.has(TOKENIZER)? || repository.get(WORLD_VOCABULARY)?.is_none() {
            repository.require(TOKENIZER)?;
        }
    }
    weights.iter().try_for_each(|file| repository.require(file).map(drop))?;
    Ok(repository.folder().expect("a fetched file has a commit"))
}

/// Refuses a model of another kind, before its weights are downloaded.
fn check_type(config: &Path) -> Result<()> {
    if LanguageModel::is_at(config)? { Ok(()) } else { Config::load(config).map(drop) }
}

fn fetch_without_safetensors(repository: &mut Repository<'_>, needs: Needs) -> Result<PathBuf> {
    let files = match repository.listing() {
        // A mirror may serve files and no lists.
        Err(error) if is_not_found(&error) => Vec::new(),
        files => files?,
    };
    if gguf::has_model(&files) && !files.iter().any(|file| file == WEIGHTS || file == INDEX) {
        return fetch_gguf(repository, &files);
    }
    let Some(config) = repository.get(CONFIG)? else {
        return Err(not_found(format!("no such folder, and the hub has no model of this name with a {WEIGHTS}")));
    };
    if needs.config {
        check_type(&config)?;
    }
    Err(not_found(format!("this model on the hub has no {WEIGHTS}, no shards of one and no GGUF file")))
}

fn fetch_gguf(repository: &mut Repository<'_>, files: &[String]) -> Result<PathBuf> {
    let parts = gguf::pick(files, repository.name.quantization)?;
    let mut paths = parts.iter().map(|part| repository.require(part)).collect::<Result<Vec<_>>>()?;
    Ok(paths.swap_remove(0))
}

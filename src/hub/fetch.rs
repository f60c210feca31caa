//! Which of a repository's files make up a model.

use std::path::{Path, PathBuf};

use super::{
    error::{is_not_found, not_found},
    gguf,
    name::is_relative_path,
    repository::Repository,
};
use crate::{
    Config, Loader, Result, Tensors,
    arch::LanguageConfig,
    error::in_file,
    files::TOKENIZER_FILES,
    model::outline::{Form, Outline},
    weights::{
        SafetensorsFile,
        adapter::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterConfig},
        folder::{CONFIG, INDEX, WEIGHTS},
        gguf::{Header, Metadata},
        modules::{self, MODULES},
        room, shard_names,
    },
};

const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_EXTRAS: [&str; 3] = ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

/// Fails if a GGUF file's tokenizer cannot be used.
pub(crate) type CheckTokenizer = fn(&Metadata) -> Result<()>;

/// The files that are wanted. A GGUF file has them all inside it.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    /// Without them, weights that the cache lacks are only outlined.
    pub weights: bool,
    pub config: bool,
    pub tokenizer: Option<CheckTokenizer>,
}

impl Needs {
    pub const MODEL: Self = Self { weights: true, config: true, tokenizer: None };
}

pub(super) struct Fetched {
    /// The model's folder, or the first part of its GGUF file.
    pub path: PathBuf,
    /// In place of weights that are not needed, unless the cache has them.
    pub outline: Option<Outline>,
}

/// What a model's small files rule out is refused before its weights.
///
/// A file that a model may lack comes before the one that it accompanies. So a cache that has the weights, or the
/// tokenizer, has all that goes with them, even if the download was interrupted and the hub is then out of reach.
pub(super) fn fetch(repository: &mut Repository<'_>, needs: Needs) -> Result<Fetched> {
    if repository.name.quantization.is_some() {
        let files = repository.listing()?;
        return fetch_gguf(repository, &files, needs);
    }
    let weights = match repository.has(WEIGHTS)? {
        true => vec![WEIGHTS.into()],
        false => repository.get(INDEX)?.map_or(Ok(Vec::new()), |index| shard_names(&index))?,
    };
    let has_base = !weights.is_empty();
    let adapter = repository.get(ADAPTER_CONFIG)?;
    if let Some(config) = &adapter {
        AdapterConfig::load(config)?;
    } else if !has_base {
        return fetch_without_safetensors(repository, needs);
    }
    if needs.config && has_base {
        check_config(&repository.require(CONFIG)?)?;
    }
    repository.get(GENERATION_CONFIG)?;
    // An embedding model's few small files come even without the tokenizer, which may be named apart.
    if let Some(list) = repository.get(MODULES)? {
        let mut files = modules::files(&list).into_iter().filter(|file| is_relative_path(file));
        files.try_for_each(|file| repository.get(&file).map(drop))?;
    }
    if needs.tokenizer.is_some() {
        TOKENIZER_EXTRAS.iter().try_for_each(|file| repository.get(file).map(drop))?;
        let [_, world, tiktoken] = TOKENIZER_FILES;
        if repository.has(TOKENIZER)?
            || (repository.get(world)?.is_none() && repository.get(tiktoken)?.is_none() && has_base)
        {
            repository.require(TOKENIZER)?;
        }
    }
    // An adapter is small, so it comes even for an outline.
    adapter.iter().try_for_each(|_| repository.require(ADAPTER_WEIGHTS).map(drop))?;
    let path = repository.folder().expect("a described file has a commit");
    if !needs.weights && !repository.has_cached(&weights) {
        let (headers, download_bytes) =
            repository.headers(&weights, |file, len| SafetensorsFile::read_header(file, len))?;
        let (tensors, form) =
            (Tensors::absent_safetensors(&headers), Form::Folder { config: path.join(CONFIG), adapter });
        return Ok(Fetched { path, outline: Some(Outline { tensors, form, download_bytes }) });
    }
    weights.iter().try_for_each(|file| repository.require(file).map(drop))?;
    Ok(Fetched { path, outline: None })
}

/// Whether a folder has a tokenizer of its own.
pub(super) fn has_tokenizer(folder: &Path) -> bool {
    TOKENIZER_FILES.iter().any(|file| folder.join(file).exists())
}

fn check_config(path: &Path) -> Result<()> {
    in_file(path, || match room::read_config(path)? {
        text if LanguageConfig::has_known_type(&text)? => LanguageConfig::from_json(&text).map(drop),
        text => Config::from_json(&text).map(drop),
    })
}

fn fetch_without_safetensors(repository: &mut Repository<'_>, needs: Needs) -> Result<Fetched> {
    let files = match repository.listing() {
        // A mirror may serve files and no lists.
        Err(error) if is_not_found(&error) => Vec::new(),
        files => files?,
    };
    if gguf::has_model(&files) && !files.iter().any(|file| file == WEIGHTS || file == INDEX) {
        return fetch_gguf(repository, &files, needs);
    }
    let Some(config) = repository.get(CONFIG)? else {
        return Err(not_found(format!("no such folder, and the hub has no model of this name with a {WEIGHTS}")));
    };
    if needs.config {
        check_config(&config)?;
    }
    Err(not_found(format!("this model on the hub has no {WEIGHTS}, no shards of one and no GGUF file")))
}

fn fetch_gguf(repository: &mut Repository<'_>, files: &[String], needs: Needs) -> Result<Fetched> {
    let parts = gguf::pick(files, repository.name.quantization)?;
    if !repository.has_cached(&parts) {
        let (mut headers, download_bytes) = repository.headers(&parts, |file, len| Header::read(file, len))?;
        let tensors = Tensors::absent(headers.iter_mut().flat_map(|header| header.tensors.drain(..)));
        let mut outline = Outline { tensors, form: Form::Gguf(headers.swap_remove(0).metadata), download_bytes };
        if needs.weights {
            Loader::new().load_outline(&mut outline)?;
        }
        if let (Some(check), Form::Gguf(metadata)) = (needs.tokenizer, &outline.form) {
            check(metadata)?;
        }
        if !needs.weights {
            let path = repository.folder().expect("a described file has a commit").join(&parts[0]);
            return Ok(Fetched { path, outline: Some(outline) });
        }
    }
    let mut paths = parts.iter().map(|part| repository.require(part)).collect::<Result<Vec<_>>>()?;
    Ok(Fetched { path: paths.swap_remove(0), outline: None })
}

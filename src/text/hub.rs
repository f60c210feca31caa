//! Finds models by their names on the Hugging Face hub.

use std::{
    env, fs, io,
    path::{self, Path, PathBuf},
    time::Duration,
};

use hf_hub::{
    Cache, CacheRepo,
    api::sync::{ApiBuilder, ApiError, ApiRepo},
};

use crate::{Config, Error, LanguageModel, Result, error::in_file, files::shard_names};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// How long the hub may take over its first answer. hf-hub itself would wait for ever.
const PATIENCE: Duration = Duration::from_secs(10);

/// The files that are wanted besides the weights.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    pub config: bool,
    pub tokenizer: bool,
}

/// The path to load `model` from, which is `model` itself unless that names a model on the hub.
///
/// It does if it has the form `owner/name`, and no `owner` exists in the working folder. Its config
/// and weights are then downloaded, unless the Hugging Face cache has them. `HF_ENDPOINT`,
/// `HF_HOME`, `HF_HUB_CACHE`, `HF_HUB_OFFLINE` and `HF_TOKEN` apply.
pub fn locate(model: impl AsRef<Path>) -> Result<PathBuf> {
    locate_files(model.as_ref(), Needs { config: true, tokenizer: false })
}

/// As [`locate`], and fetches `tokenizer.json` too.
pub fn locate_with_tokenizer(model: impl AsRef<Path>) -> Result<PathBuf> {
    locate_files(model.as_ref(), Needs { config: true, tokenizer: true })
}

pub(crate) fn locate_files(model: &Path, needs: Needs) -> Result<PathBuf> {
    let Some(name) = hub_name(model) else { return Ok(model.into()) };
    in_file(model, || {
        let mut repository = Repository::new(name)?;
        // Files lie in a folder for each commit, and a download that meets a new commit moves on to its folder.
        for _ in 0..2 {
            if let Some(folder) = repository.gather(needs)? {
                return Ok(folder);
            }
        }
        Err(io::Error::other("the model keeps changing on the hub; try again").into())
    })
}

fn hub_name(model: &Path) -> Option<&str> {
    let full_name = model.to_str()?;
    let (owner, name) = full_name.split_once('/')?;
    let names_a_file =
        model.extension().is_some_and(|end| ["json", "safetensors"].iter().any(|file| end.eq_ignore_ascii_case(file)));
    let is_local = names_a_file || fs::symlink_metadata(owner).is_ok();
    (is_plain(owner) && is_plain(name) && !is_local).then_some(full_name)
}

/// Whether `name` means the same in a URL and in a path, and stays in its folder.
fn is_plain(name: &str) -> bool {
    name.starts_with(|first| first != '.') && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn not_found(reason: String) -> Error {
    io::Error::new(io::ErrorKind::NotFound, reason).into()
}

struct Repository<'a> {
    name: &'a str,
    home: PathBuf,
    cache: Cache,
    /// Connected when the cache first lacks a file.
    remote: Option<ApiRepo>,
}

impl<'a> Repository<'a> {
    fn new(name: &'a str) -> Result<Self> {
        let caches = variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches?.join("huggingface")));
        let home = home.ok_or_else(|| Error::invalid("there is no home folder to download to; set HF_HOME"))?;
        let cache = variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from);
        Ok(Self { name, home, cache: Cache::new(path::absolute(cache)?), remote: None })
    }

    /// The folder with the files, unless they come from different commits.
    fn gather(&mut self, needs: Needs) -> Result<Option<PathBuf>> {
        let mut files = Vec::new();
        if needs.config {
            let config = self.require(CONFIG)?;
            // A model of another kind is refused before its weights are downloaded.
            if !LanguageModel::is_at(&config)? {
                drop(Config::load(&config)?);
            }
            files.push(config);
        }
        if needs.tokenizer {
            files.push(self.require(TOKENIZER)?);
        }
        let is_sharded = self.cached().get(WEIGHTS).is_none() && self.cached().get(INDEX).is_some();
        if !is_sharded && let Some(weights) = self.get(WEIGHTS)? {
            files.push(weights);
        } else {
            let index = self.get(INDEX)?.ok_or_else(|| self.lacks(WEIGHTS))?;
            for shard in shard_names(&index)? {
                files.push(self.require(&shard)?);
            }
            files.push(index);
        }
        let folder = files[0].parent();
        Ok(folder.filter(|_| files.iter().all(|file| file.parent() == folder)).map(Path::to_owned))
    }

    fn cached(&self) -> CacheRepo {
        self.cache.model(self.name.into())
    }

    fn require(&mut self, file: &str) -> Result<PathBuf> {
        self.get(file)?.ok_or_else(|| self.lacks(file))
    }

    fn lacks(&self, file: &str) -> Error {
        not_found(match self.cached().get(CONFIG) {
            Some(_) => format!("this model on the hub has no {file}"),
            None => format!("no such folder, and the hub has no model of this name with a {file}"),
        })
    }

    /// A file from the cache or else from the hub, unless the hub has none.
    fn get(&mut self, file: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cached().get(file) {
            return Ok(Some(path));
        }
        let remote = match &self.remote {
            Some(remote) => remote,
            None => self.remote.insert(self.connect(file)?),
        };
        match remote.download(file) {
            Ok(path) => Ok(Some(path)),
            Err(ApiError::RequestError(error)) if matches!(*error, ureq::Error::StatusCode(404)) => Ok(None),
            // The hub answers so for a name that does not exist, too.
            Err(ApiError::RequestError(error)) if matches!(*error, ureq::Error::StatusCode(401 | 403)) => {
                Err(not_found("no such folder, and no such model on the hub unless it needs an HF_TOKEN".into()))
            }
            Err(error) => Err(io::Error::other(format!("downloading {file} from the hub: {error}")).into()),
        }
    }

    fn connect(&self, file: &str) -> Result<ApiRepo> {
        let uncached = |why| not_found(format!("no such folder, and the hub's cache has no {file} for it; {why}"));
        if variable("HF_HUB_OFFLINE").is_some_and(|on| ["1", "on", "true", "yes"].contains(&&*on.to_lowercase())) {
            return Err(uncached("HF_HUB_OFFLINE is set".into()));
        }
        // This finds the token that `hf auth login` saves.
        let mut builder = ApiBuilder::from_cache(Cache::new(self.home.join("hub")));
        if let Some(token) = variable("HF_TOKEN") {
            builder = builder.with_token(Some(token));
        }
        if let Some(endpoint) = variable("HF_ENDPOINT") {
            builder = builder.with_endpoint(endpoint.trim_end_matches('/').into());
        }
        let api = builder.with_cache_dir(self.cache.path().clone()).build().map_err(io::Error::other)?;
        let remote = api.model(self.name.into());
        let probe = remote.info_request().config().timeout_global(Some(PATIENCE)).http_status_as_error(false);
        probe.build().call().map_err(|error| uncached(format!("the hub cannot be reached ({error})")))?;
        Ok(remote)
    }
}

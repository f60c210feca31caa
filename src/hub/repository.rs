//! The files of one commit of a repository, from the cache or else from the hub.

use std::{
    cell::OnceCell,
    io::{self, ErrorKind::InvalidData, Write},
    path::PathBuf,
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::Method;

use super::{
    cache::Cache,
    client::{Answer, Client},
    download::{Blob, download},
    failure,
    name::{Name, is_file_name, is_relative_path},
    not_found,
    retry::{Failure, with_retries},
    settings,
};
use crate::{Result, limits};

const ESCAPED_IN_REVISION: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_REVISION.remove(b'/');

pub(super) struct Repository<'a> {
    pub name: Name<'a>,
    cache: Cache,
    /// Once it is known, every file comes from it, even if the branch moves on.
    commit: Option<String>,
    /// Made for the first request, so that a cached model needs no token and no certificates.
    client: OnceCell<Client>,
}

#[derive(Deserialize)]
struct ModelInfo {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl<'a> Repository<'a> {
    /// At the commit that the cache has for the revision, if any.
    pub fn new(name: Name<'a>) -> Result<Self> {
        let cache = Cache::new(&settings::cache_folder()?, name.repository);
        let commit = if name.names_a_commit() { Some(name.revision.into()) } else { cache.commit(name.revision) };
        Ok(Self { name, cache, commit, client: OnceCell::new() })
    }

    pub fn is_offline(&self) -> bool {
        settings::offline_switch().is_some()
    }

    /// Lets the hub's next answer say which commit the revision stands for.
    pub fn move_to_newest_commit(&mut self) {
        self.commit.take_if(|_| !self.name.names_a_commit());
    }

    pub fn save_commit(&self) -> Result<()> {
        let commit = self.commit.as_ref().filter(|_| !self.name.names_a_commit());
        commit.map_or(Ok(()), |commit| self.cache.save_commit(self.name.revision, commit))
    }

    pub fn folder(&self) -> Option<PathBuf> {
        self.commit.as_ref().map(|commit| self.cache.snapshot(commit))
    }

    pub fn has(&mut self, file: &str) -> Result<bool> {
        Ok(self.cached(file).is_some() || with_retries(|| self.describe(file))?.is_some())
    }

    /// `None` if the commit has no such file.
    pub fn get(&mut self, file: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cached(file) {
            return Ok(Some(path));
        }
        with_retries(|| self.describe(file))?.map(|blob| self.store(file, &blob)).transpose()
    }

    pub fn require(&mut self, file: &str) -> Result<PathBuf> {
        self.get(file)?.ok_or_else(|| not_found(format!("this model on the hub has no {file}")))
    }

    /// Fetches those of `files` that exist. They are for a cached model, which must work without the hub.
    pub fn add_if_reachable(&mut self, files: impl Iterator<Item = &'static str>) {
        for file in files {
            if self.is_offline() || self.cached(file).is_some() {
                continue;
            }
            let blob = self.describe(file).map_err(Failure::into_error);
            if let Err(error) = blob.and_then(|blob| blob.map(|blob| self.store(file, &blob)).transpose()) {
                writeln!(
                    io::stderr(),
                    "warning: using the cached {} without any {file}: {error}",
                    self.name.repository
                )
                .ok();
                return;
            }
        }
    }

    /// The names of all the files of the revision.
    pub fn listing(&mut self) -> Result<Vec<String>> {
        let revision = utf8_percent_encode(self.name.revision, ESCAPED_IN_REVISION);
        let (path, client) = (format!("api/models/{}/revision/{revision}", self.name.repository), self.client("it")?);
        let json = with_retries(|| {
            let mut answer = client.send(&Method::GET, &path, 0)?;
            if answer.status() != 200 {
                return Err(client.refusal(&answer).into());
            }
            let json = answer.response.body_mut().with_config().limit(limits::MAX_HEADER_BYTES).read_to_vec();
            json.map_err(|error| Failure::Transient(error.into_io().into(), None))
        })?;
        let info = serde_json::from_slice(&json).ok().filter(|info: &ModelInfo| is_file_name(&info.sha));
        let info =
            info.ok_or_else(|| failure(InvalidData, "the answer is not a hub's list of files; see HF_ENDPOINT"))?;
        self.commit.get_or_insert(info.sha);
        Ok(info.siblings.into_iter().map(|file| file.rfilename).filter(|file| is_relative_path(file)).collect())
    }

    pub fn save_listing(&self, files: &[String]) -> Result<()> {
        self.commit.as_ref().map_or(Ok(()), |commit| self.cache.save_listing(commit, files))
    }

    /// The saved listing. For a name with a type, the downloaded files will do as well.
    pub fn cached_listing(&self) -> Vec<String> {
        let Some(commit) = &self.commit else { return Vec::new() };
        let may_stand_in = self.name.quantization.is_some();
        self.cache.listing(commit).or_else(|| may_stand_in.then(|| self.cache.files(commit))).unwrap_or_default()
    }

    fn cached(&self, file: &str) -> Option<PathBuf> {
        Some(self.folder()?.join(file)).filter(|path| path.is_file())
    }

    /// `wanted` is what the cache lacks.
    fn client(&self, wanted: &str) -> Result<&Client> {
        if let Some(switch) = settings::offline_switch() {
            return Err(not_found(format!(
                "no such folder, and the hub's cache does not have {wanted}; {switch} is set"
            )));
        }
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        Client::new().map(|client| self.client.get_or_init(|| client))
    }

    /// Asks by the revision's name, which every mirror knows, and again by the commit if that has moved on.
    fn request(&self, method: &Method, file: &str, start: u64) -> Result<Answer, Failure> {
        let client = self.client(&format!("its {file}"))?;
        let send = |revision| {
            let revision = utf8_percent_encode(revision, ESCAPED_IN_REVISION);
            let file = utf8_percent_encode(file, ESCAPED_IN_PATH);
            client.send(method, &format!("{}/resolve/{revision}/{file}", self.name.repository), start)
        };
        let mut answer = send(self.name.revision)?;
        let is_of_another = |answer: &Answer, commit| answer.commit.as_ref().is_some_and(|found| found != commit);
        if let Some(commit) = self.commit.as_ref().filter(|&commit| is_of_another(&answer, commit)) {
            answer = send(commit)?;
            if is_of_another(&answer, commit) {
                return Err(not_found(format!("the hub does not serve the commit {commit} of this model")).into());
            }
        }
        match answer.status() {
            200 | 206 => Ok(answer),
            300..400 if method == Method::HEAD && answer.linked_etag.is_some() => Ok(answer),
            404 if method == Method::HEAD && answer.is_absent() => Ok(answer),
            416 if start > 0 => Ok(answer),
            _ => Err(client.refusal(&answer).into()),
        }
    }

    /// `None` if the commit has no such file.
    fn describe(&mut self, file: &str) -> Result<Option<Blob>, Failure> {
        if self.commit.as_ref().is_some_and(|commit| self.cache.is_marked_absent(commit, file)) {
            return Ok(None);
        }
        let answer = self.request(&Method::HEAD, file, 0)?;
        self.commit = self.commit.take().or_else(|| answer.commit.clone());
        match (&self.commit, answer.is_absent()) {
            (Some(_), false) => Ok(Some(Blob::described_by(&answer)?)),
            (None, false) => {
                Err(failure(InvalidData, "the answer names no commit, so it is not from a hub; see HF_ENDPOINT").into())
            }
            (Some(commit), true) if answer.error_code().is_some() => {
                self.cache.mark_absent(commit, file);
                Ok(None)
            }
            (_, true) => Ok(None),
        }
    }

    fn store(&self, file: &str, blob: &Blob) -> Result<PathBuf> {
        let commit = self.commit.as_ref().expect("a described file has a commit");
        let (path, contents) = (self.cache.snapshot(commit).join(file), self.cache.blob(&blob.etag));
        let _lock = self.cache.lock(&blob.etag, file)?;
        if !path.is_file() {
            if !contents.is_file() {
                download(file, blob, &contents, |start| self.request(&Method::GET, file, start))?;
            }
            self.cache.link(&blob.etag, commit, file)?;
        }
        Ok(path)
    }
}

//! The files of one commit of a repository, from the cache or else from the hub.

use std::{
    io::{
        BufRead, BufReader,
        ErrorKind::{InvalidData, OutOfMemory},
    },
    path::{Path, PathBuf},
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::Method;

use super::{
    cache::Cache,
    client::{Answer, Client, Patience},
    download::{Blob, download},
    error::{failure, not_found},
    name::{Name, is_commit, is_file_name, is_relative_path},
    retry::{Failure, with_retries},
    settings,
};
use crate::{Error, Result, error::in_file, files::open, limits, weights::room};

const ESCAPED_IN_REVISION: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_REVISION.remove(b'/');

pub(super) struct Repository<'a> {
    pub name: Name<'a>,
    cache: Cache,
    /// Once it is known, every file comes from it, even if the branch moves on.
    pub commit: Option<String>,
    /// Whether the commit was asked for, so that it cannot move.
    is_pinned: bool,
    /// `None` while only the cache is used, which needs no token and no certificates.
    client: Option<Client>,
    /// Whether the cache did not know if some file exists.
    has_doubts: bool,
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

fn absent(file: &str) -> Error {
    not_found(format!("this model on the hub has no {file}"))
}

impl<'a> Repository<'a> {
    /// In the cache alone, at `pinned` or else at the commit that the cache has for the revision, if any.
    pub fn new(mut name: Name<'a>, pinned: Option<&str>) -> Result<Self> {
        let cache = Cache::new(&settings::cache_folder()?, name.repository);
        let pinned = if is_commit(name.revision) { Some(name.revision) } else { pinned };
        if !pinned.is_none_or(is_file_name) {
            return Err(Error::invalid("the commit to go on with cannot be one"));
        }
        let commit = pinned.map(String::from).or_else(|| cache.commit(name.revision));
        // Some mirrors know the main branch only by that name.
        if pinned.is_some() && commit == cache.commit(Name::MAIN) {
            name.revision = Name::MAIN;
        }
        Ok(Self { name, cache, commit, is_pinned: pinned.is_some(), client: None, has_doubts: false })
    }

    /// Whether the hub has nothing to add to what the cache has given. It is asked at most once, and briefly.
    pub fn is_up_to_date(&self) -> Result<bool> {
        if self.is_pinned && !self.has_doubts {
            return Ok(true);
        }
        // A mirror names the commit only for a file that exists.
        let Some(file) = self.commit.iter().flat_map(|commit| self.cache.files(commit)).min() else { return Ok(false) };
        let (client, path) = (Client::new(Patience::Brief)?, self.path_of(self.name.revision, &file));
        let answer = client.send(&Method::HEAD, &path, 0).map_err(Failure::into_error)?;
        if answer.status() >= 400 && !answer.is_absent() {
            return Err(client.refusal(&answer));
        }
        Ok(answer.commit == self.commit && !self.has_doubts)
    }

    /// From now on the hub is asked. Its next answer says which commit the revision stands for.
    pub fn go_online(&mut self) -> Result<()> {
        self.commit.take_if(|_| !self.is_pinned);
        Client::new(Patience::Usual).map(|client| self.client = Some(client))
    }

    pub fn save_commit(&self) -> Result<()> {
        let commit = self.commit.as_ref().filter(|_| !self.is_pinned);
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
        self.get(file)?.ok_or_else(|| absent(file))
    }

    pub fn has_cached(&self, files: &[String]) -> bool {
        files.iter().all(|file| self.cached(file).is_some())
    }

    /// What `parse` makes of the start of each file, given its size, and the bytes that are still to be downloaded. A
    /// download is dropped once it has given enough.
    pub fn headers<T>(
        &mut self,
        files: &[String],
        parse: impl Fn(&mut dyn BufRead, u64) -> Result<T>,
    ) -> Result<(Vec<T>, u64)> {
        let (mut headers, mut download_bytes) = (Vec::new(), 0u64);
        for file in files {
            if let Some(path) = self.cached(file) {
                let read = || open(&path).and_then(|(file, len)| parse(&mut BufReader::new(file), len));
                headers.push(in_file(&path, read)?);
                continue;
            }
            let size = with_retries(|| self.describe(file))?.ok_or_else(|| absent(file))?.size;
            download_bytes = download_bytes.saturating_add(size.unwrap_or(0));
            headers.push(with_retries(|| {
                let body = self.request(&Method::GET, file, 0)?.response.into_body();
                let size = size.or(body.content_length()).unwrap_or(u64::MAX);
                match parse(&mut BufReader::new(body.into_reader()), size) {
                    Err(Error::Io(error)) if error.kind() != OutOfMemory => Err(Failure::Transient(error.into(), None)),
                    header => Ok(in_file(Path::new(file), || header)?),
                }
            })?);
        }
        Ok((headers, download_bytes))
    }

    /// The names of all the files of the commit.
    pub fn listing(&mut self) -> Result<Vec<String>> {
        if let Some(files) = self.commit.as_ref().and_then(|commit| self.cache.listing(commit)) {
            return Ok(files);
        }
        if self.client.is_none() {
            // For a name with a type, the files that another program has downloaded may do.
            let commit = self.commit.as_ref().filter(|_| self.name.quantization.is_some());
            self.has_doubts = true;
            return Ok(commit.map(|commit| self.cache.files(commit)).unwrap_or_default());
        }
        let mut info = self.info(self.name.revision)?;
        if let Some(commit) = self.commit.as_ref().filter(|&commit| *commit != info.sha) {
            info = self.info(commit)?;
        }
        let files: Vec<_> =
            info.siblings.into_iter().map(|it| it.rfilename).filter(|it| is_relative_path(it)).collect();
        self.cache.save_listing(self.commit.get_or_insert(info.sha), &files);
        Ok(files)
    }

    fn info(&self, revision: &str) -> Result<ModelInfo> {
        let (client, revision) = (self.client(), utf8_percent_encode(revision, ESCAPED_IN_REVISION));
        let json = with_retries(|| {
            let path = format!("api/models/{}/revision/{revision}", self.name.repository);
            let mut answer = client.send(&Method::GET, &path, 0)?;
            if answer.status() != 200 {
                return Err(client.refusal(&answer).into());
            }
            let json = answer.response.body_mut().with_config().limit(limits::MAX_HEADER_BYTES).read_to_vec();
            json.map_err(|error| Failure::Transient(error.into_io().into(), None))
        })?;
        room::check_json(&json)?;
        let info = serde_json::from_slice(&json).ok().filter(|info: &ModelInfo| is_file_name(&info.sha));
        info.ok_or_else(|| failure(InvalidData, "the answer is not a hub's list of files; see HF_ENDPOINT"))
    }

    fn cached(&self, file: &str) -> Option<PathBuf> {
        Some(self.folder()?.join(file)).filter(|path| path.is_file())
    }

    fn client(&self) -> &Client {
        self.client.as_ref().expect("requests are made only online")
    }

    fn path_of(&self, revision: &str, file: &str) -> String {
        let revision = utf8_percent_encode(revision, ESCAPED_IN_REVISION);
        format!("{}/resolve/{revision}/{}", self.name.repository, utf8_percent_encode(file, ESCAPED_IN_PATH))
    }

    /// Asks by the revision's name, which every mirror knows, and again by the commit if that has moved on.
    fn request(&self, method: &Method, file: &str, start: u64) -> Result<Answer, Failure> {
        let client = self.client();
        let send = |revision| client.send(method, &self.path_of(revision, file), start);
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
        if self.client.is_none() {
            self.has_doubts = true;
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

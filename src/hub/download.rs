//! Downloads one file, resuming where it broke off. It gets its final name only when it is whole.

use std::{
    fs::{self, File},
    io::{self, ErrorKind::InvalidData, Read, Seek, Write},
    path::Path,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ring::digest;

use super::{
    cache::create_parent,
    client::Answer,
    error::failure,
    name::is_file_name,
    retry::{Backoff, Failure},
    settings,
};
use crate::{Result, error::in_file};

const BUFFER_BYTES: usize = 1 << 18;

/// A file on the hub.
pub(super) struct Blob {
    pub etag: String,
    pub size: Option<u64>,
    /// The hub's tag for a large file is its SHA-256.
    etag_is_checksum: bool,
}

impl Blob {
    pub fn described_by(answer: &Answer) -> Result<Self> {
        let etag = answer.linked_etag.as_deref().or_else(|| answer.header("etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        if !is_file_name(etag) {
            return Err(failure(
                InvalidData,
                "the answer has no usable ETag, so it is not from a hub; see HF_ENDPOINT",
            ));
        }
        let is_sha256 = etag.len() == 64 && etag.bytes().all(|c| c.is_ascii_hexdigit());
        Ok(Self {
            etag: etag.into(),
            size: answer.linked_size.or_else(|| answer.header("content-length")?.parse().ok()),
            etag_is_checksum: is_sha256 && answer.linked_etag.is_some(),
        })
    }
}

/// Saves the blob of `name` as `target`. `request` asks for it from a byte on. The caller holds its lock.
pub(super) fn download(
    name: &str,
    blob: &Blob,
    target: &Path,
    mut request: impl FnMut(u64) -> Result<Answer, Failure>,
) -> Result<()> {
    let path = target.with_added_extension("incomplete");
    let mut download = in_file(&path, || Download::open(name, blob, &path))?;
    let (mut backoff, mut furthest) = (Backoff::default(), download.len);
    while let Err(failure) = download.attempt(&mut request) {
        if download.len > furthest {
            (backoff, furthest) = (Backoff::default(), download.len);
        }
        backoff.wait(failure)?;
    }
    in_file(&path, || {
        download.file.sync_all()?;
        drop(download);
        Ok(fs::rename(&path, target)?)
    })
}

struct Download<'a> {
    name: &'a str,
    blob: &'a Blob,
    path: &'a Path,
    file: File,
    len: u64,
    progress: ProgressBar,
}

impl<'a> Download<'a> {
    fn open(name: &'a str, blob: &'a Blob, path: &'a Path) -> Result<Self> {
        create_parent(path)?;
        // What an earlier process left is kept only if the result can be checked.
        let mut file =
            File::options().read(true).write(true).create(true).truncate(!blob.etag_is_checksum).open(path)?;
        let len = file.seek(io::SeekFrom::End(0))?;
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
        let progress = match blob.size {
            Some(size) if settings::shows_progress() => ProgressBar::new(size),
            _ => ProgressBar::hidden(),
        };
        let progress = progress.with_style(style.expect("a valid template")).with_finish(ProgressFinish::AndClear);
        Ok(Self { name, blob, path, file, len, progress: progress.with_message(name.to_owned()).with_position(len) })
    }

    fn attempt(&mut self, request: &mut impl FnMut(u64) -> Result<Answer, Failure>) -> Result<(), Failure> {
        let is_resumed = self.len > 0;
        if !is_resumed || self.blob.size.is_none_or(|size| self.len < size) {
            self.receive(request(self.len)?)?;
        }
        if self.blob.size.is_some_and(|size| self.len < size) {
            return Err(self.broke_off("it ended early"));
        }
        if in_file(self.path, || Ok(self.is_intact()?))? {
            return Ok(());
        }
        self.restart()?;
        let error =
            failure(InvalidData, format!("{} arrived damaged: its size or checksum is not the hub's", self.name));
        Err(if is_resumed { Failure::Transient(error, Some(0)) } else { Failure::Permanent(error) })
    }

    fn receive(&mut self, answer: Answer) -> Result<(), Failure> {
        let range = answer.header("content-range").and_then(|range| range.strip_prefix("bytes ")?.split_once('-'));
        match answer.status() {
            206 if range.is_some_and(|(start, _)| start.parse() == Ok(self.len)) => {}
            200 => self.restart()?,
            _ => {
                self.restart()?;
                return Err(self.broke_off("it could not be resumed"));
            }
        }
        // One byte too many is enough to tell that the file is wrong.
        let wanted = self.blob.size.map_or(u64::MAX, |size| (size - self.len).saturating_add(1));
        let (mut body, mut buffer) = (answer.response.into_body().into_reader().take(wanted), vec![0; BUFFER_BYTES]);
        loop {
            let count = match body.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(count) => count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(self.broke_off(&error.to_string())),
            };
            in_file(self.path, || Ok(self.file.write_all(&buffer[..count])?))?;
            self.len += count as u64;
            self.progress.set_position(self.len);
        }
    }

    fn restart(&mut self) -> Result<()> {
        self.len = 0;
        in_file(self.path, || Ok(self.file.set_len(0).and_then(|()| self.file.rewind())?))
    }

    fn broke_off(&self, cause: &str) -> Failure {
        Failure::Transient(
            failure(io::ErrorKind::Other, format!("the download of {} broke off ({cause})", self.name)),
            None,
        )
    }

    fn is_intact(&self) -> io::Result<bool> {
        if self.blob.size.is_some_and(|size| self.len != size) {
            return Ok(false);
        }
        Ok(!self.blob.etag_is_checksum || sha256(&self.file)?.eq_ignore_ascii_case(&self.blob.etag))
    }
}

fn sha256(mut file: &File) -> io::Result<String> {
    let (mut hash, mut buffer) = (digest::Context::new(&digest::SHA256), vec![0; BUFFER_BYTES]);
    file.rewind()?;
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

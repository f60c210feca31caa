//! Plumbing for the files that are read and written.

mod access;
mod atomic;
#[cfg(feature = "cli")]
pub(crate) mod outputs;
#[cfg(all(feature = "cli", feature = "text"))]
pub(crate) mod stdin;
pub(crate) mod watch;

use std::{
    fs::File,
    io::{self, Write},
    path::Path,
};

#[cfg(any(feature = "cli", feature = "jobs"))]
pub(crate) use self::atomic::FileId;
#[cfg(any(feature = "jobs", all(feature = "cli", feature = "text")))]
pub(crate) use self::atomic::resolve;
pub(crate) use self::{access::Access, atomic::AtomicFile};
use crate::{Error, Result};

/// Opens a regular file, and gives its length. Sizes are checked against that length, which a
/// pipe or device lacks.
pub(crate) fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file").into());
    }
    Ok((File::open(path)?, metadata.len()))
}

/// Whether a file starts like one from `torch.save`: a zip archive or a bare pickle.
pub(crate) fn looks_like_pickle(start: &[u8]) -> bool {
    matches!(start, [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..])
}

/// Fails if a file starts like the few lines that a clone without git-lfs has in place of a large file.
pub(crate) fn check_not_a_pointer(start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        return Err(Error::format(
            "this is a git-lfs pointer, not the file that it stands for; fetch that with `git lfs pull`",
        ));
    }
    Ok(())
}

/// Writes little-endian `f32`.
pub(crate) fn write_floats(writer: &mut impl Write, values: &[f32]) -> io::Result<()> {
    values.chunks(8192).try_for_each(|values| {
        writer.write_all(values.iter().map(|value| value.to_le_bytes()).collect::<Vec<_>>().as_flattened())
    })
}

/// What a folder may have its tokenizer in: the usual file, RWKV's and Kimi's. The first that is there counts.
#[cfg(any(feature = "text", feature = "hub"))]
pub(crate) const TOKENIZER_FILES: [&str; 3] = ["tokenizer.json", "rwkv_vocab_v20230424.txt", "tiktoken.model"];

//! Model folders and state files.

mod atomic;
mod encoding;
mod loader;
mod safetensors;
mod shards;
mod state;
mod state_methods;
mod tensors;
mod weights;

use std::{fs::File, io, path::Path};

#[cfg(any(feature = "cli", feature = "hub"))]
pub(crate) use self::atomic::AtomicFile;
#[cfg(any(feature = "cli", feature = "text"))]
pub(crate) use self::loader::model_files;
#[cfg(feature = "hub")]
pub(crate) use self::shards::shard_names;
#[cfg(feature = "cli")]
pub(crate) use self::{
    atomic::FileId,
    encoding::{Encoding, write_floats},
    state::{StateReader, StateWriter},
};
pub use self::{loader::Loader, tensors::Tensors};
use crate::Result;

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

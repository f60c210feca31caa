//! What a copy is called, and what it must have been made from.

use std::{
    ffi::OsString,
    io,
    sync::Arc,
    thread,
    time::{Duration, UNIX_EPOCH},
};

use linattn_kernels::{Packed, Storage};
use positioned_io::ReadAt;

use super::{copy::FORMAT_VERSION, system};
use crate::{
    files::watch::Watch,
    weights::{Fingerprint, Tensor, tensor::Data},
};

/// So much of each tensor is read, for file systems whose times cannot be trusted.
const SAMPLE_BYTES: u64 = 256;

pub(in crate::weights) struct Key {
    /// The same for every version of the model's files, so that a new copy takes the place of a stale one.
    pub(super) name: u128,
    /// Of the config, and of the files as they are now.
    pub(super) contents: u128,
    /// The absolute paths of those files.
    pub(super) sources: Vec<OsString>,
}

impl Key {
    /// For tensors that lie in files, each with the type that it will be held in. `config` is a hash of all else that
    /// decides how they are packed.
    pub fn new(tensors: &[(&Tensor, Storage)], config: u128) -> io::Result<Self> {
        let (mut name, mut contents) = (Fingerprint::default(), Fingerprint::default());
        name.words([FORMAT_VERSION, Packed::LAYOUT_VERSION]);
        name.bytes(env!("CARGO_PKG_VERSION").as_bytes());
        contents.bytes(&config.to_le_bytes());
        let (mut seen, mut sources) = (Vec::new(), Vec::new());
        for &(tensor, storage) in tensors {
            let (Data::Stored { source, offset, .. }, Some(file)) = (&tensor.data, tensor.file()) else { continue };
            if !seen.contains(&Arc::as_ptr(source)) {
                seen.push(Arc::as_ptr(source));
                let path = file.path.canonicalize()?.into_os_string();
                name.bytes(path.as_encoded_bytes());
                sources.push(path);
                add_version(file, &mut contents)?;
            }
            name.bytes(tensor.name.as_bytes());
            name.bytes(storage.name().as_bytes());

            let len = tensor.storage().map_or(0, |stored| tensor.bytes_as(stored));
            let mut sample = vec![0; SAMPLE_BYTES.min(len) as usize];
            file.file.read_exact_at(*offset, &mut sample)?;
            contents.bytes(&offset.to_le_bytes());
            contents.bytes(&sample);
        }
        contents.bytes(&name.finish().to_le_bytes());
        Ok(Self { name: name.finish(), contents: contents.finish(), sources })
    }
}

fn add_version(file: &Watch, hash: &mut Fingerprint) -> io::Result<()> {
    let about = file.file.metadata()?;
    let system::Version { inode, changed } = system::version(&about)?;
    // A write within the same tick of the file system's clock would leave the times as they are.
    let tick = Duration::from_millis(if changed.subsec_nanos() == 0 { 2000 } else { 20 });
    thread::sleep(tick.saturating_sub((UNIX_EPOCH + changed).elapsed().unwrap_or_default()));
    let modified = about.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
    let facts = [inode.into(), about.len().into(), changed.as_nanos(), modified.as_nanos()];
    hash.bytes(facts.map(u128::to_le_bytes).as_flattened());
    Ok(())
}

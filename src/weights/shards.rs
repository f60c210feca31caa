//! The index of a checkpoint that is divided among several safetensors files.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use serde::Deserialize;

use super::room;
use crate::{Error, Result, error::in_file, limits};

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub(super) fn is_index(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().ends_with(".index.json"))
}

/// The names of the files that an index lists, sorted. They lie beside it.
pub(crate) fn shard_names(index: &Path) -> Result<Vec<String>> {
    in_file(index, || {
        let text = room::read_text(index, "the index's size in bytes", limits::MAX_HEADER_BYTES)?;
        room::check_json(text.as_bytes())?;
        let Index { weight_map } = serde_json::from_str(&text)
            .map_err(|error| Error::format(format!("not a valid index of shards: {error}")))?;
        let names: BTreeSet<_> = weight_map.into_values().collect();
        match names.iter().find(|name| Path::new(name).file_name().is_none_or(|last| last != name.as_str())) {
            Some(name) => Err(Error::format(format!("the shard {name:?} is not the name of a file beside the index"))),
            None => Ok(names.into_iter().collect()),
        }
    })
}

//! Makes sure of memory before a file is parsed. Parsers abort when they run out, and a file of 100 MB can make them
//! take thirty times that.

use std::{io, path::Path};

use crate::{
    Result,
    exec::memory,
    files::{check_not_a_pointer, open},
    limits,
};

/// For the many small allocations that nobody counts.
const HEADROOM: u64 = 16 << 20;

/// A parser may hold a string several times over: escaped, in a buffer, in a tree and in its result.
pub(crate) const STRING_COPIES: u64 = 6;

/// Fails unless there is room for `bytes`, and some to spare.
pub(crate) fn check(what: &str, bytes: u64) -> Result<()> {
    memory::check(what, bytes)?;
    // A buffer this large is mapped and never touched, which meets any limit on the process and costs no memory.
    let floats = bytes.saturating_add(HEADROOM) / size_of::<f32>() as u64;
    memory::buffer(what, floats.try_into().unwrap_or(usize::MAX)).map(drop)
}

/// Fails unless there is room to parse `json`.
pub(crate) fn check_json(json: &[u8]) -> Result<()> {
    check_json_with(json, |len| STRING_COPIES * len)
}

/// `string_bytes` gives the most memory that a string of some length will take.
pub(crate) fn check_json_with(json: &[u8], string_bytes: impl Fn(u64) -> u64) -> Result<()> {
    // serde's buffer for untagged and flattened types, a copy of it and a tree of values, each with room to grow.
    const VALUE: u64 = 192;
    const LIST: u64 = 512;
    const OBJECT: u64 = 1024;

    let (mut bytes, mut string_start, mut at) = (json.len() as u64, None, 0);
    while at < json.len() {
        match (json[at], string_start) {
            (b'"', None) => string_start = Some(at),
            (b'"', Some(start)) => (bytes, string_start) = (bytes + string_bytes((at - start) as u64), None),
            (b'\\', Some(_)) => at += 1,
            (b',' | b':', None) => bytes += VALUE,
            (b'[', None) => bytes += LIST,
            (b'{', None) => bytes += OBJECT,
            _ => {}
        }
        at += 1;
    }
    check("parsing this file", bytes)
}

/// A UTF-8 file of at most `limit` bytes, without its byte-order mark. `what` names its size in an error.
pub(crate) fn read_text(path: &Path, what: &'static str, limit: u64) -> Result<String> {
    let (file, len) = open(path)?;
    limits::at_most(what, len, limit)?;
    check("reading this file", len)?;
    let mut text = io::read_to_string(file)?;
    check_not_a_pointer(text.as_bytes())?;
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text)
}

/// A config or a tuning file, which there is room to parse.
pub(crate) fn read_config(path: &Path) -> Result<String> {
    let text = read_text(path, "the config's size in bytes", limits::MAX_CONFIG_BYTES)?;
    check_json(text.as_bytes()).map(|()| text)
}

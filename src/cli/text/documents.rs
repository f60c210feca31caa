//! Files with one document a line: plain text, or JSON Lines.

use std::{
    io::{BufRead, Read},
    path::Path,
};

use clap::ValueEnum;
use serde_json::Value;

use crate::{Error, Result, limits::MAX_TEXT_BYTES};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Format {
    Text,
    Jsonl,
}

impl Format {
    pub fn by_extension(path: &Path) -> Option<Self> {
        let extension = path.extension()?.to_ascii_lowercase();
        ["jsonl", "ndjson", "json"].iter().any(|known| extension == *known).then_some(Self::Jsonl)
    }
}

/// Calls `visit` with each document and the number of bytes read so far. Without a `format` the file
/// is text, unless its first document looks like JSON.
pub(super) fn for_each(
    mut reader: impl BufRead,
    (mut format, field): (Option<Format>, &str),
    mut visit: impl FnMut(String, u64) -> Result<()>,
) -> Result<()> {
    let (mut bytes, mut position, mut number) = (Vec::new(), 0, 0);
    loop {
        bytes.clear();
        // With room for a byte-order mark and a line end.
        let limit = MAX_TEXT_BYTES + 5;
        let len = reader.by_ref().take(limit + 1).read_until(b'\n', &mut bytes)? as u64;
        position += len;
        match len {
            0 => return Ok(()),
            _ if len > limit => return Err(bad_line(number + 1, too_long())),
            _ => {}
        }
        let line = bytes.strip_suffix(b"\n").unwrap_or(&bytes);
        for line in line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == b'\r') {
            number += 1;
            if let Some(document) = parse(line, &mut format, field).map_err(|reason| bad_line(number, reason))? {
                visit(document, position)?;
            }
        }
    }
}

fn bad_line(number: u64, reason: String) -> Error {
    Error::format(format!("line {number}: {reason}"))
}

fn too_long() -> String {
    format!("longer than the limit of {MAX_TEXT_BYTES} bytes")
}

fn parse(line: &[u8], format: &mut Option<Format>, field: &str) -> Result<Option<String>, String> {
    // Files that were joined end to end have a byte-order mark each.
    let line = str::from_utf8(line).map_err(|_| "not UTF-8; save the file as that")?.trim_start_matches('\u{feff}');
    if line.len() as u64 > MAX_TEXT_BYTES {
        return Err(too_long());
    }
    if line.trim().is_empty() {
        return Ok(None);
    }
    if format.is_none() && serde_json::from_str::<Value>(line).is_ok_and(|value| value.is_object()) {
        return Err("this may be text or JSON Lines; say which with --format".into());
    }
    if *format.get_or_insert(Format::Text) == Format::Text {
        return Ok(Some(line.into()));
    }
    let value: Value =
        serde_json::from_str(line).map_err(|error| format!("not valid JSON at column {}", error.column()))?;
    match value.as_str().or(value[field].as_str()) {
        Some(document) => Ok(Some(document.into())),
        None => Err(format!("expected a string, or an object with one in {field:?}; --field names another")),
    }
}

//! Files with one document a line: plain text, or JSON Lines.

use std::{
    io::{self, BufRead},
    path::Path,
};

use clap::ValueEnum;

use super::json_lines;
use crate::{Error, Result, limits::MAX_TEXT_BYTES, text::check_no_nul};

const BYTE_ORDER_MARK: &str = "\u{feff}";
const MAX_LINE_BYTES: usize = MAX_TEXT_BYTES as usize + BYTE_ORDER_MARK.len();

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
    reader: impl BufRead,
    (mut format, field): (Option<Format>, &str),
    mut visit: impl FnMut(String, u64) -> Result<()>,
) -> Result<()> {
    let (mut lines, mut line, mut number) = (Lines { reader, position: 0, after_cr: false }, Vec::new(), 0u64);
    while lines.read(&mut line)? {
        number += 1;
        let bad_line = |reason| Error::format(format!("line {number}: {reason}"));
        if let Some(document) = parse(&line, &mut format, field).map_err(bad_line)? {
            visit(document, lines.position)?;
        }
    }
    Ok(())
}

/// Lines that end in LF, CR or both.
struct Lines<R> {
    reader: R,
    position: u64,
    after_cr: bool,
}

impl<R: BufRead> Lines<R> {
    /// Replaces `line` with the next, without its end, or gives false. It stops early in one that is too long.
    fn read(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        line.clear();
        while line.len() <= MAX_LINE_BYTES {
            let bytes = self.reader.fill_buf()?;
            if bytes.is_empty() {
                return Ok(!line.is_empty());
            }
            let start = usize::from(self.after_cr && bytes[0] == b'\n');
            let end = (start..bytes.len()).find(|&at| matches!(bytes[at], b'\n' | b'\r'));
            line.extend(&bytes[start..end.unwrap_or(bytes.len())]);
            self.after_cr = end.is_some_and(|end| bytes[end] == b'\r');
            let used = end.map_or(bytes.len(), |end| end + 1);
            self.reader.consume(used);
            self.position += used as u64;
            if end.is_some() {
                break;
            }
        }
        Ok(true)
    }
}

fn parse(line: &[u8], format: &mut Option<Format>, field: &str) -> Result<Option<String>, String> {
    let unmarked = line.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(line);
    if unmarked.len() as u64 > MAX_TEXT_BYTES {
        return Err(match *format == Some(Format::Jsonl) && unmarked.trim_ascii_start().starts_with(b"[") {
            true => json_lines::ARRAY_ADVICE.into(),
            false => format!("longer than the limit of {MAX_TEXT_BYTES} bytes"),
        });
    }
    // Files that were joined end to end have a byte-order mark each.
    let line =
        str::from_utf8(line).map_err(|_| "not UTF-8; save the file as that")?.trim_start_matches(BYTE_ORDER_MARK);
    let without_nul = |text: &str| check_no_nul(text).map_err(|error| error.to_string());
    without_nul(line)?;
    if line.trim().is_empty() {
        return Ok(None);
    }
    if format.is_none() && json_lines::is_object(line) {
        return Err("this may be text or JSON Lines; say which with --format".into());
    }
    if format.is_none() && json_lines::is_array_of_documents(line) {
        return Err(format!("{}, or score it as it is with --format text", json_lines::ARRAY_ADVICE));
    }
    if *format.get_or_insert(Format::Text) == Format::Text {
        return Ok(Some(line.into()));
    }
    let document = json_lines::document(line, field)?;
    without_nul(&document).map(|()| Some(document))
}

#[cfg(test)]
mod tests {
    use std::io::{BufReader, Read};

    use super::*;

    #[test]
    fn line_ends_are_found_wherever_the_buffer_ends() {
        for capacity in 1..8 {
            let reader = BufReader::with_capacity(capacity, &b"a\r\nb\r\rc\n\r\n\nde"[..]);
            let (mut lines, mut line, mut all) =
                (Lines { reader, position: 0, after_cr: false }, Vec::new(), Vec::new());
            while lines.read(&mut line).unwrap() {
                all.push(String::from_utf8(line.clone()).unwrap());
            }
            assert_eq!((all.join("|").as_str(), lines.position), ("a|b||c|||de", 13));
        }
    }

    #[test]
    fn the_limit_is_on_a_line_and_not_on_a_file_of_cr_lines() {
        let half = || io::repeat(b'a').take(MAX_TEXT_BYTES / 2 + 9);
        let mut documents = 0;
        let reader = BufReader::new(half().chain(&b"\r"[..]).chain(half()));
        let count = |_, _| {
            documents += 1;
            Ok(())
        };
        for_each(reader, (None, "text"), count).unwrap();
        assert_eq!(documents, 2);
    }
}

//! Files with one record a line: plain text, or JSON Lines.

use std::io::{self, BufRead, BufReader, Read};

use super::{
    entry::{Entry, Visit, Wanted, as_text},
    json_lines,
};
use crate::{
    Error, Result,
    jobs::{format::Format, record::Record},
    limits::MAX_TEXT_BYTES,
};

const BYTE_ORDER_MARK: &str = "\u{feff}";
const MAX_LINE_BYTES: usize = MAX_TEXT_BYTES as usize + BYTE_ORDER_MARK.len();

/// Without a `format`, the first line that is not blank decides.
pub(super) fn read<'w>(
    bytes: impl Read,
    mut format: Option<Format>,
    wanted: &'w Wanted,
    visit: Visit<'_, 'w>,
) -> Result<()> {
    let (mut lines, mut line) = (Lines::new(BufReader::new(bytes)), Vec::new());
    while lines.read(&mut line)? {
        visit(Entry { bytes: &line, record: parse(&line, &mut format, wanted).transpose() })?;
    }
    Ok(())
}

fn parse<'w>(line: &[u8], format: &mut Option<Format>, wanted: &'w Wanted) -> Result<Option<Record<'w>>> {
    let unmarked = line.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(line);
    if unmarked.len() as u64 > MAX_TEXT_BYTES {
        return Err(match *format == Some(Format::Jsonl) && unmarked.trim_ascii_start().starts_with(b"[") {
            true => Error::format(json_lines::ARRAY_ADVICE),
            false => Error::format(format!("longer than the limit of {MAX_TEXT_BYTES} bytes")),
        });
    }
    // Files that were joined end to end have a byte-order mark each.
    let line = as_text(line)?.trim_start_matches(BYTE_ORDER_MARK);
    if line.trim().is_empty() {
        return Ok(None);
    }
    if format.is_none() && json_lines::is_object(line) {
        if !wanted.expects_json {
            return Err(Error::format("this may be text or JSON Lines; say which with --format"));
        }
        *format = Some(Format::Jsonl);
    }
    if format.is_none() && json_lines::is_array_of_documents(line) {
        return Err(Error::format(format!("{}, or take it as it is with --format text", json_lines::ARRAY_ADVICE)));
    }
    match format.get_or_insert(Format::Text) {
        Format::Jsonl => json_lines::parse(line, wanted).map(Some),
        _ if wanted.refuses_text => {
            Err(Error::format("this is plain text, which has no fields; if it is a table, say which with --format"))
        }
        _ => Ok(Some(Record { bare_text: Some(line.into()), ..Record::default() })),
    }
}

/// Lines that end in LF, CR or both.
struct Lines<R> {
    reader: R,
    after_cr: bool,
    /// Whether the last line was too long, so that its rest has yet to be passed over.
    is_in_long_line: bool,
}

impl<R: BufRead> Lines<R> {
    fn new(reader: R) -> Self {
        Self { reader, after_cr: false, is_in_long_line: false }
    }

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
            if !self.is_in_long_line {
                line.extend(&bytes[start..end.unwrap_or(bytes.len())]);
            }
            self.after_cr = end.is_some_and(|end| bytes[end] == b'\r');
            let used = end.map_or(bytes.len(), |end| end + 1);
            self.reader.consume(used);
            if end.is_some() && !std::mem::take(&mut self.is_in_long_line) {
                return Ok(true);
            }
        }
        self.is_in_long_line = true;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_ends_are_found_wherever_the_buffer_ends() {
        for capacity in 1..8 {
            let reader = BufReader::with_capacity(capacity, &b"a\r\nb\r\rc\n\r\n\nde"[..]);
            let (mut lines, mut line, mut all) = (Lines::new(reader), Vec::new(), Vec::new());
            while lines.read(&mut line).unwrap() {
                all.push(String::from_utf8(line.clone()).unwrap());
            }
            assert_eq!(all.join("|"), "a|b||c|||de");
        }
    }

    #[test]
    fn the_limit_is_on_a_line_and_not_on_a_file_of_cr_lines() {
        let run = |len| io::repeat(b'a').take(len).chain(&b"\r"[..]);
        let half = MAX_TEXT_BYTES / 2 + 9;
        let mut lines = Lines::new(BufReader::new(run(half).chain(run(half)).chain(run(3 * half)).chain(run(1))));
        let (mut line, mut lengths) = (Vec::new(), Vec::new());
        while lines.read(&mut line).unwrap() {
            lengths.push(line.len().min(MAX_LINE_BYTES) as u64);
        }
        assert_eq!(lengths, [half, half, MAX_LINE_BYTES as u64, 1]);
    }
}

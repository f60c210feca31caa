//! Files with one document a line: plain text, or JSON Lines.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    path::{Path, PathBuf},
    sync::Once,
};

use clap::ValueEnum;
use flate2::read::MultiGzDecoder;

use super::json_lines::{self, Json};
use crate::{
    Error, Result,
    error::in_file,
    limits::MAX_TEXT_BYTES,
    text::{Conversation, check_no_nul},
};

const BYTE_ORDER_MARK: &str = "\u{feff}";
const MAX_LINE_BYTES: usize = MAX_TEXT_BYTES as usize + BYTE_ORDER_MARK.len();

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Format {
    Text,
    Jsonl,
}

fn has_extension(path: &Path, known: &[&str]) -> bool {
    path.extension()
        .and_then(OsStr::to_str)
        .is_some_and(|own| known.iter().any(|known| own.eq_ignore_ascii_case(known)))
}

#[derive(Default)]
pub(super) struct Row {
    pub line: u64,
    pub text: String,
    /// In place of the text.
    pub conversation: Option<Conversation>,
    pub context: String,
    /// The JSON of each field that is passed through.
    pub kept: Vec<String>,
}

pub(super) struct Line<'a> {
    pub number: u64,
    /// How many bytes have been read, after any decompression.
    pub position: u64,
    pub bytes: &'a [u8],
    /// A blank line has none.
    pub row: Option<Result<Row, String>>,
}

/// Finds the fields to keep that no row has, which are probably misspelt.
pub(super) struct UnseenFields<'a> {
    names: Vec<Option<&'a String>>,
    has_rows: bool,
}

impl<'a> UnseenFields<'a> {
    pub fn new(keep: &'a [String]) -> Self {
        Self { names: keep.iter().map(Some).collect(), has_rows: false }
    }

    pub fn look_at(&mut self, line: &Line<'_>) {
        let Some(Ok(row)) = &line.row else { return };
        self.has_rows = true;
        for (name, value) in self.names.iter_mut().zip(&row.kept) {
            name.take_if(|_| value != "null");
        }
    }

    pub fn warn(&self) -> io::Result<()> {
        let mut names = self.names.iter().flatten().filter(|_| self.has_rows);
        names.try_for_each(|name| writeln!(io::stderr(), "warning: --keep {name:?}: no row has a value in this field"))
    }
}

pub(super) struct Reader {
    pub path: PathBuf,
    /// Without one, the extension decides, or else the first document.
    pub format: Option<Format>,
    /// Whether a first document that is a JSON object is taken for one. Otherwise it is ambiguous.
    pub expects_json: bool,
    /// Where an object's text may be, and whether that may be a list of messages.
    pub fields: Vec<String>,
    pub takes_messages: bool,
    pub context: Option<String>,
    pub keep: Vec<String>,
}

impl Reader {
    fn is_stdin(&self) -> bool {
        self.path == Path::new("-")
    }

    pub fn is_pipe(&self) -> Result<bool> {
        Ok(self.is_stdin() || in_file(&self.path, || Ok(!self.path.metadata()?.is_file()))?)
    }

    pub fn bad_line(&self, number: u64, why: String) -> Error {
        Error::File { path: self.path.clone(), error: Error::format(format!("line {number}: {why}")).into() }
    }

    /// The bytes, and the name that the file has without its compression.
    fn open(&self) -> io::Result<(Box<dyn Read>, PathBuf)> {
        let (path, inner) = (&self.path, self.path.with_extension(""));
        Ok(match () {
            _ if self.is_stdin() => (Box::new(io::stdin().lock()), inner),
            _ if has_extension(path, &["gz"]) => (Box::new(MultiGzDecoder::new(File::open(path)?)), inner),
            _ if has_extension(path, &["zst", "zstd"]) => (Box::new(zstd::Decoder::new(File::open(path)?)?), inner),
            _ => (Box::new(File::open(path)?), path.clone()),
        })
    }

    pub fn for_each(&self, mut visit: impl FnMut(Line<'_>) -> Result<()>) -> Result<()> {
        let (reader, name) = in_file(&self.path, || Ok(self.open()?))?;
        let mut format = self.format.or(has_extension(&name, &["jsonl", "ndjson", "json"]).then_some(Format::Jsonl));
        let (mut lines, mut bytes, mut number) = (Lines::new(BufReader::new(reader)), Vec::new(), 0);
        while in_file(&self.path, || Ok(lines.read(&mut bytes)?))? {
            number += 1;
            let row = self.parse(&bytes, &mut format).transpose().map(|row| row.map(|row| Row { line: number, ..row }));
            visit(Line { number, position: lines.position, bytes: &bytes, row })?;
        }
        Ok(())
    }

    fn parse(&self, line: &[u8], format: &mut Option<Format>) -> Result<Option<Row>, String> {
        let unmarked = line.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(line);
        if unmarked.len() as u64 > MAX_TEXT_BYTES {
            return Err(match *format == Some(Format::Jsonl) && unmarked.trim_ascii_start().starts_with(b"[") {
                true => json_lines::ARRAY_ADVICE.into(),
                false => format!("longer than the limit of {MAX_TEXT_BYTES} bytes"),
            });
        }
        if [&b"\x1f\x8b"[..], b"\x28\xb5\x2f\xfd"].iter().any(|magic| line.starts_with(magic)) {
            return Err("this is compressed; give it a name that ends in .gz or .zst, or decompress it".into());
        }
        // Files that were joined end to end have a byte-order mark each.
        let line =
            str::from_utf8(line).map_err(|_| "not UTF-8; save the file as that")?.trim_start_matches(BYTE_ORDER_MARK);
        without_nul(line)?;
        if line.trim().is_empty() {
            return Ok(None);
        }
        if format.is_none() && json_lines::is_object(line) {
            *format = Some(
                self.expects_json
                    .then_some(Format::Jsonl)
                    .ok_or("this may be text or JSON Lines; say which with --format")?,
            );
        }
        if format.is_none() && json_lines::is_array_of_documents(line) {
            return Err(format!("{}, or score it as it is with --format text", json_lines::ARRAY_ADVICE));
        }
        match format.get_or_insert(Format::Text) {
            Format::Jsonl => self.parse_json(&Json::parse(line)?).map(Some),
            Format::Text if self.context.is_some() || !self.keep.is_empty() => {
                Err("this is plain text, which has no fields".into())
            }
            Format::Text => {
                static WARNING: Once = Once::new();
                if self.expects_json {
                    WARNING.call_once(|| {
                        drop(writeln!(io::stderr(), "warning: this is plain text, so --field does nothing"))
                    });
                }
                Ok(Some(Row { text: line.into(), ..Row::default() }))
            }
        }
    }

    fn parse_json(&self, json: &Json<'_>) -> Result<Row, String> {
        let string = |field: &str| serde_json::from_str::<String>(field).ok();
        let mut row = Row {
            kept: self.keep.iter().map(|name| json.field(name).unwrap_or("null").into()).collect(),
            ..Row::default()
        };
        let field = self.fields.iter().find_map(|name| json.field(name).filter(|&field| field != "null"));
        if let Some(messages) = field.filter(|field| self.takes_messages && field.starts_with('[')) {
            let whole = format!(r#"{{"messages": {messages}, "tools": {}}}"#, json.field("tools").unwrap_or("null"));
            row.conversation = Some(Conversation::from_json(&whole).map_err(|error| error.to_string())?);
        } else if self.takes_messages && field.is_some() && field == json.field("messages") && self.fields.len() > 1 {
            return Err("messages must be a list, not a string that holds one".into());
        } else {
            let names: Vec<_> = self.fields.iter().map(|name| format!("{name:?}")).collect();
            let missing =
                || format!("expected a string, or an object with one in {}; --field names another", names.join(" or "));
            row.text = field.map_or_else(|| json.as_string(), string).ok_or_else(missing)?;
        }
        if let Some(name) = &self.context {
            row.context = json.field(name).and_then(string).ok_or_else(|| format!("expected a string in {name:?}"))?;
        }
        without_nul(&row.text).and(without_nul(&row.context)).map(|()| row)
    }
}

fn without_nul(text: &str) -> Result<(), String> {
    check_no_nul(text).map_err(|error| error.to_string())
}

/// Lines that end in LF, CR or both.
struct Lines<R> {
    reader: R,
    position: u64,
    after_cr: bool,
    /// Whether the last line was too long, so that its rest has yet to be passed over.
    is_in_long_line: bool,
}

impl<R: BufRead> Lines<R> {
    fn new(reader: R) -> Self {
        Self { reader, position: 0, after_cr: false, is_in_long_line: false }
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
            self.position += used as u64;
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
            assert_eq!((all.join("|").as_str(), lines.position), ("a|b||c|||de", 13));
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

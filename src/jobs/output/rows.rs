//! Results as lines of text.

use std::{
    borrow::Cow,
    io::{self, Write},
};

use serde::de::IgnoredAny;

use crate::jobs::record::{Column, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::jobs) enum Layout {
    /// With escapes in place of quotes, so that a result is one line.
    Tsv,
    Csv,
    Jsonl,
    /// A strict JSON array for each result, from which Parquet is made in the end.
    Arrays,
}

impl Layout {
    pub(super) fn write_header(self, columns: &[Column], out: &mut impl Write) -> io::Result<()> {
        let names: Vec<_> = columns.iter().map(|column| Value::Text(column.name.clone())).collect();
        if matches!(self, Self::Tsv | Self::Csv) { self.write(columns, &names, out) } else { Ok(()) }
    }

    pub(super) fn write(self, columns: &[Column], row: &[Value], out: &mut impl Write) -> io::Result<()> {
        let (start, between, end) = match self {
            Self::Csv => {
                let mut writer = csv::WriterBuilder::new().buffer_capacity(256).from_writer(Unflushed(out));
                row.iter().try_for_each(|value| writer.write_field(&*csv_cell(value)))?;
                writer.write_record(None::<&[u8]>)?;
                return writer.flush();
            }
            Self::Tsv => ("", "\t", "\n"),
            Self::Jsonl => ("{", ",", "}\n"),
            Self::Arrays => ("[", ",", "]\n"),
        };
        for (index, (column, value)) in columns.iter().zip(row).enumerate() {
            out.write_all(if index == 0 { start } else { between }.as_bytes())?;
            if self == Self::Jsonl {
                serde_json::to_writer(&mut *out, &column.name)?;
                out.write_all(b":")?;
            }
            match (self, value) {
                (Self::Tsv, Value::Null | Value::Blank) => Ok(()),
                (Self::Tsv, Value::Float(number)) => write!(out, "{number:.4}"),
                (Self::Tsv, Value::Text(text) | Value::Json(text)) => write_escaped(text, out),
                (Self::Arrays, Value::Json(json)) if json == "NaN" => Value::Null.write_json(out),
                (Self::Arrays, Value::Json(json)) if serde_json::from_str::<IgnoredAny>(json).is_err() => {
                    Value::Text(json.clone()).write_json(out)
                }
                _ => value.write_json(out),
            }?;
        }
        out.write_all(end.as_bytes())
    }
}

/// Lets the csv crate empty its buffer after each row, without a call to the system.
struct Unflushed<W>(W);

impl<W: Write> Write for Unflushed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Whether a spreadsheet would run it. A number with a sign is none, so that such an id comes back unchanged.
fn is_formula(text: &str) -> bool {
    text.trim_start().starts_with(['=', '+', '-', '@']) && !text.parse().is_ok_and(f64::is_finite)
}

/// An apostrophe goes before a formula. One that has some already gets another, so that the first can be removed.
fn csv_cell(value: &Value) -> Cow<'_, str> {
    match value {
        Value::Null | Value::Blank => "".into(),
        Value::Float(number) if number.is_nan() => "NaN".into(),
        Value::Text(text) | Value::Json(text) if is_formula(text.trim_start_matches('\'')) => format!("'{text}").into(),
        Value::Text(text) | Value::Json(text) => text.into(),
        other => other.to_json().into(),
    }
}

/// Escapes what would end the cell or steer a terminal. An apostrophe goes before a formula or a quotation.
fn write_escaped(text: &str, out: &mut impl Write) -> io::Result<()> {
    if is_formula(text) || text.trim_start().starts_with(['"', '\'']) {
        out.write_all(b"'")?;
    }
    let needs_escape = |c: char| c.is_control() || c == '\\';
    text.split_inclusive(needs_escape).try_for_each(|part| match part.char_indices().next_back() {
        Some((at, last)) if needs_escape(last) => write!(out, "{}{}", &part[..at], last.escape_default()),
        _ => out.write_all(part.as_bytes()),
    })
}

//! The values of records and of results.

use std::{
    io::{self, Write},
    sync::Arc,
};

use crate::Error;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Null,
    /// An empty cell of a CSV file, which may stand for an empty text or for a null.
    Blank,
    Text(String),
    /// Any other JSON. From the input, it is passed on as it was written.
    Json(String),
    Float(f64),
    Integer(u64),
    Ids(Vec<u32>),
    Floats(Vec<f32>),
}

impl Value {
    pub fn from_json(json: &str) -> Self {
        let text = json.starts_with('"').then(|| serde_json::from_str(json).ok()).flatten();
        text.map_or_else(|| if json == "null" { Self::Null } else { Self::Json(json.into()) }, Self::Text)
    }

    pub fn write_json(&self, out: &mut impl Write) -> io::Result<()> {
        Ok(match self {
            Self::Null => return out.write_all(b"null"),
            Self::Json(json) => return out.write_all(json.as_bytes()),
            Self::Blank => serde_json::to_writer(out, ""),
            Self::Text(text) => serde_json::to_writer(out, text),
            Self::Float(number) => serde_json::to_writer(out, number),
            Self::Integer(number) => serde_json::to_writer(out, number),
            Self::Ids(ids) => serde_json::to_writer(out, ids),
            Self::Floats(numbers) => serde_json::to_writer(out, numbers),
        }?)
    }

    pub fn to_json(&self) -> String {
        let mut json = Vec::new();
        self.write_json(&mut json).expect("memory takes every write");
        String::from_utf8(json).expect("JSON is UTF-8")
    }
}

/// One result.
pub(super) type Row = Vec<Value>;

/// What a job has asked for of one record.
#[derive(Default)]
pub(super) struct Record<'a> {
    /// A line of plain text, or a JSON string, which has no fields.
    pub bare_text: Option<String>,
    pub fields: Vec<(&'a str, Value)>,
    /// In a table, all its columns, for messages.
    pub columns: Option<Arc<str>>,
}

impl Record<'_> {
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.fields.iter().find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    /// The value, unless it stands for none.
    pub fn filled(&self, name: &str) -> Option<&Value> {
        self.get(name).filter(|value| !matches!(value, Value::Null | Value::Blank))
    }

    /// Why none of `names` has a text.
    pub fn lacks(&self, names: &[&str], advice: &str) -> Error {
        let quoted = names.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(" or ");
        Error::invalid(match (names.iter().find_map(|name| Some((name, self.get(name)?))), &self.columns) {
            (Some((name, Value::Null)), _) => format!("{name:?} is null"),
            (Some((name, Value::Blank)), _) => format!("{name:?} is empty"),
            (Some((name, _)), _) => format!("expected a string in {name:?}"),
            (None, Some(columns)) => format!("there is no column {quoted}{advice}; the header has {columns}"),
            (None, None) => format!("there is no field {quoted}{advice}"),
        })
    }
}

/// What a column of results holds.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ColumnType {
    /// A string.
    Text,
    /// A whole number.
    Integer,
    /// A number, or null in place of NaN.
    Float,
    /// A list of token ids.
    Ids,
    /// A list of `f32`.
    Floats,
    /// A number for each of these labels.
    ByLabel(Vec<String>),
    /// Any JSON.
    Json,
    /// Whatever this field of the record holds.
    Kept(String),
}

/// A column of a job's results.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Column {
    /// Its name.
    pub name: String,
    /// What it holds.
    pub holds: ColumnType,
}

impl Column {
    pub(super) fn new(name: &str, holds: ColumnType) -> Self {
        Self { name: name.into(), holds }
    }
}

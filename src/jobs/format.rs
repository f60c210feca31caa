//! What a file's name says of its contents.

use std::{
    ffi::OsStr,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    str::FromStr,
};

use flate2::{read::MultiGzDecoder, write::GzEncoder};
use serde::{Deserialize, Serialize, de::value::StrDeserializer};

use crate::{Error, Result};

/// How a file holds records.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Format {
    /// A document on each line.
    Text,
    /// A JSON object or string on each line.
    Jsonl,
    /// A header and then records, as spreadsheets write them.
    Csv,
    /// The same, with tabs.
    Tsv,
    /// With tabs, and a quotation mark is a character like any other.
    UnquotedTsv,
    /// Apache Parquet, which needs the feature `parquet`.
    Parquet,
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let name = StrDeserializer::<serde::de::value::Error>::new(name);
        Self::deserialize(name).map_err(|error| Error::invalid(error.to_string()))
    }
}

impl Format {
    pub(super) fn is_table(self) -> bool {
        !matches!(self, Self::Text | Self::Jsonl)
    }

    pub(super) fn of(path: &Path) -> Option<Self> {
        match extension(&Compression::of(path).1).as_str() {
            "jsonl" | "ndjson" | "json" => Some(Self::Jsonl),
            "csv" => Some(Self::Csv),
            "tsv" => Some(Self::Tsv),
            "parquet" | "pq" => Some(Self::Parquet),
            _ => None,
        }
    }
}

/// In lower case, or empty.
pub(super) fn extension(path: &Path) -> String {
    path.extension().and_then(OsStr::to_str).unwrap_or_default().to_ascii_lowercase()
}

#[cfg(not(feature = "parquet"))]
pub(super) fn no_parquet() -> Error {
    Error::invalid("this build of linattn lacks the feature `parquet`")
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// With the name that the file has without it.
    pub fn of(path: &Path) -> (Self, PathBuf) {
        match extension(path).as_str() {
            "gz" => (Self::Gzip, path.with_extension("")),
            "zst" | "zstd" => (Self::Zstd, path.with_extension("")),
            _ => (Self::None, path.into()),
        }
    }

    pub fn decoder(self, bytes: impl Read + 'static) -> io::Result<Box<dyn Read>> {
        Ok(match self {
            Self::None => Box::new(bytes),
            Self::Gzip => Box::new(MultiGzDecoder::new(bytes)),
            Self::Zstd => Box::new(zstd::Decoder::new(bytes)?),
        })
    }

    pub fn encode(self, mut from: impl Read, mut to: impl Write) -> io::Result<()> {
        match self {
            Self::None => io::copy(&mut from, &mut to).map(drop),
            Self::Gzip => {
                let mut encoder = GzEncoder::new(to, flate2::Compression::default());
                io::copy(&mut from, &mut encoder).and_then(|_| encoder.try_finish())
            }
            Self::Zstd => zstd::stream::copy_encode(from, to, 0),
        }
    }
}

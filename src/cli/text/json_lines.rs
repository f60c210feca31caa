//! Takes fields from a line of JSON. Other fields are skipped unread, so a value in one that
//! Rust has no type for, such as `1e999` or half a surrogate pair, does no harm.

use std::{borrow::Cow, collections::HashMap};

use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::json::without_non_finite;

pub(super) const ARRAY_ADVICE: &str =
    "this is a JSON array, but JSON Lines has one document a line; convert it with jq -c '.[]'";

/// A line that is valid JSON, as Python writes it.
pub(super) struct Json<'a> {
    written: &'a str,
    /// Of the same length.
    mended: Cow<'a, str>,
}

impl<'a> Json<'a> {
    pub fn parse(line: &'a str) -> Result<Self, String> {
        if line.trim_start().starts_with('[') {
            return Err(ARRAY_ADVICE.into());
        }
        let mended = without_non_finite(line);
        match serde_json::from_str::<IgnoredAny>(&mended) {
            Ok(_) => Ok(Self { written: line, mended }),
            Err(error) if error.is_eof() => {
                Err("not valid JSON: the value must end on the line where it begins".into())
            }
            Err(error) => Err(format!("not valid JSON at column {}", error.column())),
        }
    }

    pub fn as_string(&self) -> Option<String> {
        serde_json::from_str(&self.mended).ok()
    }

    /// The JSON of a field, as it was written. In `a.b`, `b` is a field of `a`, or an index into it.
    pub fn field(&self, name: &str) -> Option<&'a str> {
        let found = find(&self.mended, name)?;
        let start = found.as_ptr().addr() - self.mended.as_ptr().addr();
        // What stands for a word such as NaN is followed by spaces that the word is not.
        let padding = self.mended[start + found.len()..].bytes().take_while(|&byte| byte == b' ').count();
        Some(self.written[start..start + found.len() + padding].trim_end())
    }
}

fn find<'a>(json: &'a str, name: &str) -> Option<&'a str> {
    let child = |name: &str| match serde_json::from_str::<HashMap<String, &RawValue>>(json) {
        Ok(fields) => fields.get(name).map(|value| value.get()),
        Err(_) => {
            serde_json::from_str::<Vec<&RawValue>>(json).ok()?.get(name.parse::<usize>().ok()?).map(|value| value.get())
        }
    };
    child(name).or_else(|| name.split_once('.').and_then(|(first, rest)| find(child(first)?, rest)))
}

pub(super) fn is_object(line: &str) -> bool {
    line.trim_start().starts_with('{') && is_json(line)
}

/// Whether the line is an array of strings or objects, or the first line of one that is indented.
pub(super) fn is_array_of_documents(line: &str) -> bool {
    let Some(rest) = line.trim().strip_prefix('[') else { return false };
    rest.is_empty() || rest.trim_start().starts_with(['"', '{']) && is_json(line)
}

fn is_json(line: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(&without_non_finite(line)).is_ok()
}

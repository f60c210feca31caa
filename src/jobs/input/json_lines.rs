//! Takes fields from a line of JSON. Other fields are skipped unread, so a value in one that
//! Rust has no type for, such as `1e999` or half a surrogate pair, does no harm.

use std::collections::HashMap;

use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::entry::Wanted;
use crate::{
    Error, Result,
    jobs::record::{Record, Value},
    json::without_non_finite,
};

pub(super) const ARRAY_ADVICE: &str =
    "this is a JSON array, but JSON Lines has one document a line; convert it with jq -c '.[]'";

/// Reads a line of JSON, as Python writes it.
pub(super) fn parse<'w>(line: &str, wanted: &'w Wanted) -> Result<Record<'w>> {
    if line.trim_start().starts_with('[') {
        return Err(Error::format(ARRAY_ADVICE));
    }
    // It is as long as the line, so a place in one is the same place in the other.
    let mended = without_non_finite(line);
    let Ok(fields) = serde_json::from_str::<Fields<'_>>(&mended) else {
        return match serde_json::from_str::<IgnoredAny>(&mended) {
            Ok(_) => Ok(Record { bare_text: serde_json::from_str(&mended).ok(), ..Record::default() }),
            Err(error) if error.is_eof() => {
                Err(Error::format("not valid JSON: the value must end on the line where it begins"))
            }
            Err(error) => Err(Error::format(format!("not valid JSON at column {}", error.column()))),
        };
    };
    let as_written = |found: &str| {
        let start = found.as_ptr().addr() - mended.as_ptr().addr();
        // What stands for a word such as NaN is followed by spaces that the word is not.
        let padding = mended[start + found.len()..].bytes().take_while(|&byte| byte == b' ').count();
        Value::from_json(line[start..start + found.len() + padding].trim_end())
    };
    let field =
        |name: &'w String| Some((name.as_str(), as_written(descend(name, |name| Some(fields.get(name)?.get()))?)));
    Ok(Record { fields: wanted.names.iter().filter_map(field).collect(), ..Record::default() })
}

type Fields<'a> = HashMap<String, &'a RawValue>;

/// The JSON of a field. In `a.b`, `b` is a field of `a`, or an index into it.
pub(super) fn find<'a>(json: &'a str, name: &str) -> Option<&'a str> {
    descend(name, |name| match serde_json::from_str::<Fields<'a>>(json) {
        Ok(fields) => fields.get(name).map(|value| value.get()),
        Err(_) => Some(serde_json::from_str::<Vec<&RawValue>>(json).ok()?.get(name.parse::<usize>().ok()?)?.get()),
    })
}

fn descend<'a>(name: &str, child: impl Fn(&str) -> Option<&'a str>) -> Option<&'a str> {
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

//! Takes the document from a line of JSON. Other fields are skipped unread, so a value in one that
//! Rust has no type for, such as `1e999` or half a surrogate pair, does no harm.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::text::without_non_finite;

pub(super) const ARRAY_ADVICE: &str =
    "this is a JSON array, but JSON Lines has one document a line; convert it with jq -c '.[]'";

pub(super) fn document(line: &str, field: &str) -> Result<String, String> {
    if line.trim_start().starts_with('[') {
        return Err(ARRAY_ADVICE.into());
    }
    let line = without_non_finite(line);
    let mut json = serde_json::Deserializer::from_str(&line);
    match Document(Some(field)).deserialize(&mut json).and_then(|document| json.end().map(|()| document)) {
        Ok(document) => Ok(document),
        Err(error) if error.is_data() => {
            Err(format!("expected a string, or an object with one in {field:?}; --field names another"))
        }
        Err(error) if error.is_eof() => Err("not valid JSON: the value must end on the line where it begins".into()),
        Err(error) => Err(format!("not valid JSON at column {}", error.column())),
    }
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

/// A string or, if a field is named, an object with one there.
struct Document<'a>(Option<&'a str>);

impl<'de> DeserializeSeed<'de> for Document<'_> {
    type Value = String;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<String, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Document<'_> {
    type Value = String;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a document")
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<String, A::Error> {
        let mut document = None;
        while let Some(key) = object.next_key::<String>()? {
            if Some(key.as_str()) == self.0 {
                document = Some(object.next_value_seed(Document(None))?);
            } else {
                object.next_value::<IgnoredAny>()?;
            }
        }
        document.ok_or_else(|| de::Error::custom("no document"))
    }
}

//! Parses configs, with errors that name the field.

use serde::{Deserialize, de::DeserializeOwned};

use crate::{Error, Result, json::without_infinities};

/// The fields that decide how to read the others.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub(super) struct Kind {
    pub model_type: String,
    pub format_version: Option<u64>,
}

pub(super) fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    let text = without_infinities(text.trim_start_matches('\u{feff}'));
    let mut json = serde_json::Deserializer::from_str(&text);
    let parsed = serde_path_to_error::deserialize(&mut json).map_err(|error| config_error("", error))?;
    json.end().map_err(|error| Error::format(format!("not a valid config: {error}")))?;
    Ok(parsed)
}

/// An error in or under the field `name`, or anywhere in the config if that is empty.
pub(super) fn config_error(name: &str, error: serde_path_to_error::Error<serde_json::Error>) -> Error {
    let inner = (error.path().iter().len() > 0 && error.inner().is_data()).then(|| error.path().to_string());
    let field = [name, inner.as_deref().unwrap_or_default()].join(".").replace(".[", "[");
    Error::format(match field.trim_matches('.') {
        "" => format!("not a valid config: {}", error.inner()),
        field => format!("not a valid config: {field}: {}", error.inner()),
    })
}

//! The small JSON files that transformers saves beside a model.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::{Error, Result, error::in_file, json::without_non_finite, limits, weights::room};

pub(super) fn read_text(path: &Path) -> Result<String> {
    room::read_text(path, "the file's size in bytes", limits::MAX_HEADER_BYTES)
}

/// What a byte takes in a trie or an automaton, as those of added tokens, patterns and Unigram's pieces do.
pub(super) const AUTOMATON_BYTES: u64 = 256;

/// Fails unless there is room to make a tokenizer of `json`.
pub(super) fn check_room(json: &str) -> Result<()> {
    // Up to this length, what is counted for an added token's other fields covers its text.
    let short = if json.contains("\"unk_id\"") { 0 } else { 64 };
    room::check_json_with(json.as_bytes(), |len| {
        room::STRING_COPIES * len + AUTOMATON_BYTES * len.saturating_sub(short)
    })
}

/// One of transformers' optional JSON files.
#[derive(Default)]
pub(in crate::text) struct Settings {
    path: PathBuf,
    /// Null if there is no such file.
    fields: Value,
}

impl Settings {
    /// `path` is for errors.
    pub fn new(path: &Path, fields: Map<String, Value>) -> Self {
        Self { path: path.into(), fields: fields.into() }
    }

    pub fn read(path: &Path) -> Result<Self> {
        in_file(path, || {
            if !path.try_exists()? {
                return Ok(Self::default());
            }
            let text = read_text(path)?;
            check_room(&text)?;
            let fields = serde_json::from_str(&without_non_finite(&text))
                .map_err(|error| Error::format(format!("not a valid JSON object: {error}")))?;
            Ok(Self::new(path, fields))
        })
    }

    /// Null if it is absent.
    pub fn field(&self, name: &str) -> &Value {
        &self.fields[name]
    }

    pub fn exists(&self) -> bool {
        !self.fields.is_null()
    }

    /// None if the field is absent or null.
    pub fn get<'a, T>(
        &'a self,
        field: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let value = &self.fields[field];
        let wrong = || Error::format(format!("{field} should be {expected}, but is {value}"));
        in_file(&self.path, || (!value.is_null()).then(|| read(value).ok_or_else(wrong)).transpose())
    }

    pub(super) fn token(&self, field: &str) -> Result<Option<&str>> {
        self.get(field, "a token's text", |token| token.as_str().or(token["content"].as_str()))
    }

    /// With their ids. Any that is blank, such as the empty line that ends RWKV's reply, stays text.
    pub(super) fn added_tokens(&self) -> Vec<(AddedToken, u32)> {
        let added = |(id, token): (&String, &Value)| {
            let content = token["content"].as_str().filter(|content| !content.trim().is_empty())?;
            Some((AddedToken::from(content, token["special"] != false).normalized(false), id.parse().ok()?))
        };
        self.field("added_tokens_decoder").as_object().into_iter().flatten().filter_map(added).collect()
    }

    /// Those that lie in the vocabulary, of one id or a list.
    pub fn ids(&self, field: &str, vocab_size: usize) -> Result<Vec<u32>> {
        let ids = self.get(field, "a token id or a list of them", |ids| match ids {
            Value::Array(ids) => ids.iter().map(Value::as_i64).collect(),
            id => Some(vec![id.as_i64()?]),
        })?;
        Ok(ids.into_iter().flatten().filter(|id| (0..vocab_size as i64).contains(id)).map(|id| id as u32).collect())
    }
}

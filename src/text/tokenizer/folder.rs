//! A `tokenizer.json` or an RWKV vocabulary, and the files that transformers saves beside it.

use std::{
    io,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{Pipeline, Tokenizer, world};
use crate::{
    Error, Result,
    error::in_file,
    files::{WORLD_VOCABULARY, open},
    json::without_non_finite,
    limits,
    text::tokens::{Choice, Declared},
};

const TOKENIZER: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const TOKEN_MAP: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";

impl Tokenizer {
    /// From the contents of a `tokenizer.json` alone.
    pub fn from_json(json: &str) -> Result<Self> {
        let pipeline: Pipeline = serde_json::from_str(json.trim_start_matches('\u{feff}'))
            .map_err(|error| Error::format(format!("not a valid tokenizer: {error}")))?;
        let start = leading_ids(&serde_json::to_value(pipeline.get_post_processor()).unwrap_or_default());
        let start = (!start.is_empty()).then(|| Choice::new(start, TOKENIZER));
        Ok(Self::new(pipeline, Declared { start, ..Declared::default() }, None).read_from(json))
    }

    /// The folder's `tokenizer.json`, unless it has only an RWKV vocabulary.
    pub fn file_in(folder: &Path) -> PathBuf {
        let files = [TOKENIZER, WORLD_VOCABULARY].map(|name| folder.join(name));
        files.iter().find(|file| file.exists()).unwrap_or(&files[0]).clone()
    }

    /// The files that [`load`](Self::load) reads for a `tokenizer.json` or its folder, if they exist.
    pub fn files(path: &Path) -> [PathBuf; 4] {
        let file = if path.is_dir() { Self::file_in(path) } else { path.into() };
        let [config, token_map, template] = [CONFIG, TOKEN_MAP, TEMPLATE].map(|name| file.with_file_name(name));
        [file, config, token_map, template]
    }
}

pub(super) fn load(path: &Path) -> Result<Tokenizer> {
    let [file, config, token_map, template] = Tokenizer::files(path);
    let (config, token_map) = (Settings::read(&config)?, Settings::read(&token_map)?);
    let mut tokenizer = in_file(&file, || {
        let text = read_text(&file)?;
        let is_world =
            file.extension().is_some_and(|extension| extension == "txt") && !text.trim_start().starts_with('{');
        if is_world { Ok(world::read(&text, &config)?.read_from(&text)) } else { Tokenizer::from_json(&text) }
    })?;
    let named = |field| -> Result<Option<Choice>> {
        for (settings, source) in [(&config, CONFIG), (&token_map, TOKEN_MAP)] {
            if let Some(token) = settings.token(field)? {
                return Ok(tokenizer.id_of(token).map(|id| Choice::new([id], source)));
            }
        }
        Ok(None)
    };
    let (bos, eos) = (named("bos_token")?, named("eos_token")?);

    let declared = &mut tokenizer.declared;
    (declared.bos, declared.eos) = (bos.as_ref().map(|bos| bos.ids[0]).or(declared.bos), eos);
    // transformers 5 goes by the post-processor alone, but files from before it may have only this flag.
    if declared.start.is_none() && config.exists() {
        let adds_start = config.get("add_bos_token", "true or false", Value::as_bool)? == Some(true);
        declared.start = match bos.filter(|_| adds_start) {
            // It names a token that the vocabulary lacks, so the model's config decides.
            None if adds_start && config.token("bos_token")?.is_some() => None,
            bos => Some(bos.unwrap_or(Choice::new([], CONFIG))),
        };
    }
    tokenizer.chat_template = match template.exists() {
        true => Some(in_file(&template, || read_text(&template))?),
        false => default_template(&config.fields["chat_template"]).map(String::from),
    };
    Ok(tokenizer)
}

/// What a post-processor, in its JSON form, puts before a text.
fn leading_ids(processor: &Value) -> Vec<u32> {
    fn items(value: &Value) -> impl DoubleEndedIterator<Item = &Value> {
        value.as_array().into_iter().flatten()
    }
    let id = |id: &Value| id.as_u64()?.try_into().ok();
    match processor["type"].as_str() {
        Some("Sequence") => items(&processor["processors"]).rev().flat_map(leading_ids).collect(),
        Some("TemplateProcessing") => items(&processor["single"])
            .map_while(|piece| piece["SpecialToken"]["id"].as_str())
            .flat_map(|name| items(&processor["special_tokens"][name]["ids"]).filter_map(id))
            .collect(),
        // BERT's and RoBERTa's.
        _ => Vec::from_iter(id(&processor["cls"][1])),
    }
}

/// The field is one template, or a list of named ones.
fn default_template(field: &Value) -> Option<&str> {
    field.as_str().or_else(|| field.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str())
}

fn read_text(path: &Path) -> Result<String> {
    let (file, len) = open(path)?;
    limits::at_most("the file's size in bytes", len, limits::MAX_HEADER_BYTES)?;
    let mut text = io::read_to_string(file)?;
    if text.starts_with("version https://git-lfs") {
        return Err(Error::format("this is a git-lfs pointer, not the file that it stands for; run `git lfs pull`"));
    }
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text)
}

/// One of transformers' optional JSON files.
#[derive(Default)]
pub(in crate::text) struct Settings {
    path: PathBuf,
    /// Null if there is no such file.
    fields: Value,
}

impl Settings {
    pub fn read(path: &Path) -> Result<Self> {
        in_file(path, || {
            if !path.try_exists()? {
                return Ok(Self::default());
            }
            let fields = serde_json::from_str(&without_non_finite(&read_text(path)?))
                .map_err(|error| Error::format(format!("not a valid JSON object: {error}")))?;
            Ok(Self { path: path.into(), fields: Value::Object(fields) })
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
    fn get<'a, T>(&'a self, field: &str, expected: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let value = &self.fields[field];
        let wrong = || Error::format(format!("{field} should be {expected}, but is {value}"));
        in_file(&self.path, || (!value.is_null()).then(|| read(value).ok_or_else(wrong)).transpose())
    }

    fn token(&self, field: &str) -> Result<Option<&str>> {
        self.get(field, "a token's text", |token| token.as_str().or(token["content"].as_str()))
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

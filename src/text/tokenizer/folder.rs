//! A `tokenizer.json` or a vocabulary of RWKV's or Kimi's kind, and the files that transformers saves beside it.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{
    Pipeline, Tokenizer,
    declared::{Choice, Declared},
    settings::{Settings, check_room, read_text},
    tiktoken, world,
};
use crate::{
    Error, Result,
    error::in_file,
    files::TOKENIZER_FILES,
    weights::gguf::{Gguf, is_gguf},
};

const TOKENIZER: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const TOKEN_MAP: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";

impl Tokenizer {
    /// From a GGUF file, a `tokenizer.json` by any name, an RWKV vocabulary in a `.txt` file, Kimi's in a `.model`
    /// file, or a folder that has one.
    pub fn load(path: &Path) -> Result<Self> {
        if is_gguf(path) { in_file(path, || Self::from_gguf(&Gguf::open(path)?.metadata)) } else { load(path) }
    }

    /// From the contents of a `tokenizer.json` alone.
    pub fn from_json(json: &str) -> Result<Self> {
        check_room(json)?;
        let pipeline: Pipeline = serde_json::from_str(json.trim_start_matches('\u{feff}'))
            .map_err(|error| Error::format(format!("not a valid tokenizer: {error}")))?;
        let [start, appended] =
            surrounding_ids(&serde_json::to_value(pipeline.get_post_processor()).unwrap_or_default());
        let start = (!start.is_empty()).then(|| Choice::new(start, TOKENIZER));
        Ok(Self::new(pipeline, Declared { start, appended, ..Declared::default() }, None).read_from(json))
    }

    /// The folder's `tokenizer.json`, unless it has only a vocabulary of RWKV's or Kimi's kind.
    pub fn file_in(folder: &Path) -> PathBuf {
        let files = TOKENIZER_FILES.map(|name| folder.join(name));
        files.iter().find(|file| file.exists()).unwrap_or(&files[0]).clone()
    }

    /// The files that [`load`](Self::load) reads for a `tokenizer.json` or its folder, if they exist.
    pub fn files(path: &Path) -> [PathBuf; 4] {
        let file = if path.is_dir() { Self::file_in(path) } else { path.into() };
        let [config, token_map, template] = [CONFIG, TOKEN_MAP, TEMPLATE].map(|name| file.with_file_name(name));
        [file, config, token_map, template]
    }
}

fn load(path: &Path) -> Result<Tokenizer> {
    let [file, config, token_map, template] = Tokenizer::files(path);
    let (config, token_map) = (Settings::read(&config)?, Settings::read(&token_map)?);
    let mut tokenizer = in_file(&file, || {
        let text = read_text(&file)?;
        match file.extension().and_then(|extension| extension.to_str()).filter(|_| !text.trim_start().starts_with('{'))
        {
            Some("txt") => Ok(world::read(&text, &config)?.read_from(&text)),
            Some("model") => Ok(tiktoken::read(&text, &config)?.read_from(&text)),
            _ => Tokenizer::from_json(&text),
        }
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
    if declared.appended.is_empty() && config.get("add_eos_token", "true or false", Value::as_bool)? == Some(true) {
        declared.appended = declared.eos.iter().flat_map(|eos| eos.ids.clone()).collect();
    }
    tokenizer.chat_template = match template.exists() {
        true => Some(in_file(&template, || read_text(&template))?),
        false => default_template(config.field("chat_template")).map(String::from),
    };
    Ok(tokenizer)
}

/// What a post-processor, in its JSON form, puts before a text and after it.
fn surrounding_ids(processor: &Value) -> [Vec<u32>; 2] {
    fn items(value: &Value) -> &[Value] {
        value.as_array().map_or(&[], Vec::as_slice)
    }
    let id = |id: &Value| id.as_u64()?.try_into().ok();
    match processor["type"].as_str() {
        Some("Sequence") => items(&processor["processors"])
            .iter()
            .map(surrounding_ids)
            .fold(Default::default(), |[before, after], [first, last]| {
                [[first, before].concat(), [after, last].concat()]
            }),
        Some("TemplateProcessing") => {
            let mut sides = items(&processor["single"]).split(|piece| piece["SpecialToken"].is_null());
            [(); 2].map(|()| {
                let names = sides.next().into_iter().flatten().filter_map(|piece| piece["SpecialToken"]["id"].as_str());
                names.flat_map(|name| items(&processor["special_tokens"][name]["ids"])).filter_map(id).collect()
            })
        }
        // BERT's and RoBERTa's.
        _ => ["cls", "sep"].map(|token| Vec::from_iter(id(&processor[token][1]))),
    }
}

/// The field is one template, or a list of named ones.
fn default_template(field: &Value) -> Option<&str> {
    field.as_str().or_else(|| field.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str())
}

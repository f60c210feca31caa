//! What must be the same for a job to be resumed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::{
    documents::Documents,
    format::Format,
    job::{Job, Task},
};
use crate::text::{Sampling, TextModel};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Identity {
    /// A hash of each thing that changes the results, so that a message can name the one that differs.
    Parts(BTreeMap<String, String>),
    /// Version 1 of the progress has one hash of them all.
    Whole(String),
}

fn hash(text: &str) -> String {
    format!("{:016x}", xxh3_64(text.as_bytes()))
}

/// The settings that are given, in a fixed order. So one that a later release adds changes no hash until it is used.
fn given(value: &Value) -> String {
    match value {
        Value::Object(fields) => {
            let fields: BTreeMap<_, _> = fields.iter().map(|(name, value)| (name, given(value))).collect();
            fields
                .iter()
                .filter(|(_, value)| !value.is_empty())
                .map(|(name, value)| format!("{name}({value})"))
                .collect()
        }
        Value::Null | Value::Bool(false) => String::new(),
        Value::Array(items) if items.is_empty() => String::new(),
        other => other.to_string(),
    }
}

impl Job {
    /// `layout` names the way in which the results are collected.
    pub(super) fn identity(&self, model: &TextModel, layout: &str) -> Identity {
        let recommended = match &self.task {
            Task::Generate(options) => Some(options.sampling.limited_over(model.chat_sampling()).settings()),
            _ => None,
        };
        let parts = [
            ("model", json!(format!("{} {}", model.model().fingerprint(), model.model().precision()))),
            ("tokenizer, chat template or generation config", json!(model.tokenizer_fingerprint().to_string())),
            ("task or its options", json!({"columns": self.columns_with(&[]).ok(), "options": self.task})),
            ("sampling", json!(recommended)),
            (
                "--record-settings",
                json!(matches!(&self.task, Task::Generate(own) if own.record_settings == Some(false))),
            ),
            ("--field", json!(self.field)),
            ("--system", json!(self.system)),
            ("--user", json!(self.user)),
            ("thinking", json!(self.thinking.map(u8::from))),
            ("--truncate", json!(self.truncate)),
            ("--shard", json!(self.shard)),
            ("--format", json!(self.format)),
            ("format of the output", json!(layout)),
        ];
        let parts = parts.iter().map(|(name, value)| (name, given(value))).filter(|(_, value)| !value.is_empty());
        Identity::Parts(parts.map(|(name, value)| (name.to_string(), hash(&value))).collect())
    }

    /// What version 1 of the progress had for this job, if it is one that could be run then.
    pub(super) fn identity_in_version_1(
        &self,
        model: &TextModel,
        documents: &Documents<'_>,
        json: bool,
    ) -> Option<Identity> {
        let is_new = self.system.is_some() || self.user.is_some() || self.thinking.is_some() || self.truncate.is_some();
        let (columns, fields, settings): (&[_], &[_], _) = match &self.task {
            _ if is_new || self.shard.is_some() || self.format.is_some_and(Format::is_table) => return None,
            Task::Score(options) => (
                &[
                    "log_likelihood",
                    "perplexity",
                    "bits_per_byte",
                    "tokens",
                    "bytes",
                    "token_ids",
                    "token_log_likelihoods",
                ],
                &["text"],
                format!("{json} {}", options.per_token),
            ),
            // An embedding model's own recipe was not followed then.
            Task::Embed(_) if model.has_embedding_recipe() => return None,
            Task::Embed(pooling) => (&[], &["text"], format!("{pooling:?}").replace("Auto", "Mean")),
            Task::Generate(options) if options.schema.is_none() && options.n.is_none() => {
                let sampling = options.sampling.limited_over(Sampling::new());
                let sampling = options.logprobs.into_iter().fold(sampling, Sampling::with_logprobs);
                (
                    &["text", "finish_reason", "prompt_tokens", "tokens", "logprobs"],
                    &["messages", "prompt"],
                    format!("{json} {} {}", options.special, sampling.settings()),
                )
            }
            _ => return None,
        };
        let (lm, mut tokenizer) = (model.model(), Xxh3::new());
        let spellings = (0..lm.vocab_size() as u32).filter_map(|id| model.tokenizer.spelling(id));
        let rest = format!("{:?} {:?} {:?}", model.start_token_ids(), model.end_token_ids(), model.chat_template());
        spellings.chain([rest]).for_each(|part| tokenizer.update((part + "\0").as_bytes()));
        Some(Identity::Whole(hash(&format!(
            "{} {} {:032x} {columns:?} {:?} {:?} {:?} {:?} {settings}",
            lm.fingerprint(),
            lm.precision(),
            tokenizer.digest128(),
            self.format,
            if self.field.is_some() { &documents.fields } else { fields },
            documents.context_field,
            self.keep,
        ))))
    }
}

impl Identity {
    /// The name of something that differs.
    pub fn difference<'a>(&'a self, other: &'a Self) -> &'a str {
        match (self, other) {
            (Self::Parts(one), Self::Parts(other)) => one
                .keys()
                .chain(other.keys())
                .find(|&name| one.get(name) != other.get(name))
                .map_or("job", String::as_str),
            _ => "model or an option",
        }
    }
}

//! What a job is to do.

use std::{path::PathBuf, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{
    format::Format,
    record::{Column, ColumnType},
    sampling::SamplingOptions,
};
use crate::{Error, Labelled, Result, error::list, limits, text::Pooling};

/// What is done with each record.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Task {
    /// How likely the model finds its text, or the last of its `messages`.
    Score(Scoring),
    /// One vector.
    Embed(#[serde(with = "by_name")] Pooling),
    /// How likely each of these labels is as the start of the reply. A model with a [classifier's
    /// head](crate::Classifier) gives its own labels, which may be left out.
    Classify(Vec<String>),
    /// Its `tokens` and their `labels`, from a model whose head labels tokens. `Classify` is this for such a model.
    Tag,
    /// A text that goes on from it, or answers it.
    Generate(Generating),
    /// The server's answer to it, which is a request of OpenAI's Batch API.
    #[cfg(feature = "api")]
    Batch(Serving),
}

mod by_name {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use crate::text::Pooling;

    pub fn serialize<S: Serializer>(pooling: &Pooling, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&format_args!("{pooling:?}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Pooling, D::Error> {
        String::deserialize(from)?.parse().map_err(D::Error::custom)
    }
}

/// The options of [`Task::Score`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scoring {
    /// The field with a text that comes before the document, and is not scored.
    pub context_field: Option<String>,
    /// Adds each token's id and log-likelihood.
    pub per_token: bool,
}

/// The options of [`Task::Generate`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Generating {
    /// A record's own settings come before these.
    pub sampling: SamplingOptions,
    /// Whether a record's fields `max_tokens`, `temperature` and so on are settings. By default they are, unless
    /// there is a template, which makes such a field ambiguous.
    pub record_settings: Option<bool>,
    /// The JSON of a schema that every reply keeps to.
    pub schema: Option<String>,
    /// Samples for each record, with a result each.
    pub n: Option<usize>,
    /// Adds each token's log-probability, with this many alternatives.
    pub logprobs: Option<usize>,
    /// Reads the spelling of a special token in a plain prompt as that token.
    pub special: bool,
}

/// The options of [`Task::Batch`].
#[cfg(feature = "api")]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Serving {
    /// What the answers call the model.
    pub name: String,
    /// The most tokens that a prompt and its reply may have, if the model allows as many.
    pub context: usize,
}

/// One of `count` parts that together cover the input once: every `count`th record, from record `index` on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shard {
    /// From 0.
    pub index: u64,
    /// Of all the parts.
    pub count: u64,
}

/// From `I/N`.
impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
        let (index, count) = numbers.unwrap_or_default();
        Self { index, count }.checked()
    }
}

impl Shard {
    fn checked(self) -> Result<Self> {
        if self.index < self.count { Ok(self) } else { Err(Error::invalid("a shard is I/N, with I from 0 to N - 1")) }
    }
}

/// A model on the hub: its name as the user gave it, and the commit that this stood for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the type's own line says it")]
pub struct HubModel {
    pub name: String,
    pub commit: String,
}

/// A task, and how its records are read and its results written. Start from [`Job::new`], since fields may be added.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Job {
    /// What is done with each record.
    pub task: Task,
    /// The field that has the text, in place of `text`, `prompt` or `messages`. `a.b` is the field `b` of `a`.
    pub field: Option<String>,
    /// Makes each record a conversation that begins with this system message.
    pub system: Option<String>,
    /// Makes each record a conversation whose question is this Jinja template over the record's fields.
    pub user: Option<String>,
    /// Whether a model that can think before it answers does so. By default it does not, except that in
    /// [`Task::Generate`] without a schema the model's template decides.
    pub thinking: Option<bool>,
    /// Keeps only this many tokens of each text that is taken from a record.
    pub truncate: Option<usize>,
    /// Fields that are copied into the results. `new=old` renames one.
    pub keep: Vec<String>,
    /// Does only a part of the input.
    pub shard: Option<Shard>,
    /// Reports a bad record and goes on.
    pub skip_bad: bool,
    /// The most texts that are generated at once.
    pub streams: usize,
    /// Of the input, in place of what its name says.
    pub format: Option<Format>,
    /// A file whose name picks the format, in place of standard output.
    pub output: Option<PathBuf>,
    /// Writes JSON Lines and not TSV, where no name says which.
    pub json: bool,
    /// Goes on from where the same job stopped, and does nothing if it has finished.
    pub resume: bool,
    /// Is recorded with the progress, for [`Job::resumed_commit`].
    pub hub_model: Option<HubModel>,
    /// Files besides the input that the output may not replace, such as the model's.
    pub protected: Vec<PathBuf>,
}

impl Default for Job {
    fn default() -> Self {
        Self::new(Task::Score(Scoring::default()))
    }
}

impl Job {
    /// With no options, and 16 streams.
    pub fn new(task: Task) -> Self {
        Self {
            task,
            field: None,
            system: None,
            user: None,
            thinking: None,
            truncate: None,
            keep: Vec::new(),
            shard: None,
            skip_bad: false,
            streams: 16,
            format: None,
            output: None,
            json: false,
            resume: false,
            hub_model: None,
            protected: Vec::new(),
        }
    }

    /// From an object with the names of the fields, in which a task is like `{"classify": ["yes", "no"]}`.
    pub fn from_json(json: &str) -> Result<Self> {
        let parsed = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json));
        parsed.map_err(|error| Error::invalid(error.to_string().split(" at line ").next().unwrap_or_default()))
    }

    /// The columns that the task gives, then those that say where the record was, and then the kept ones. `places`
    /// names the middle ones.
    pub(super) fn columns_with(&self, places: &[&str]) -> Result<Vec<Column>> {
        use ColumnType::{ByLabel, Float, Floats, Ids, Integer, Json, Kept, Text};
        let own = match &self.task {
            Task::Score(Scoring { per_token, .. }) => vec![
                ("log_likelihood", Float, true),
                ("perplexity", Float, true),
                ("bits_per_byte", Float, true),
                ("tokens", Integer, true),
                ("bytes", Integer, true),
                ("token_ids", Ids, *per_token),
                ("token_log_likelihoods", Floats, *per_token),
            ],
            Task::Embed(_) => vec![("embedding", Floats, true)],
            Task::Classify(labels) => vec![("label", Text, true), ("probabilities", ByLabel(labels.clone()), true)],
            Task::Tag => vec![("tokens", Json, true), ("labels", Json, true)],
            Task::Generate(Generating { logprobs, n, .. }) => vec![
                ("text", Text, true),
                ("finish_reason", Text, true),
                ("prompt_tokens", Integer, true),
                ("tokens", Integer, true),
                ("thinking", Text, self.thinking == Some(true)),
                ("logprobs", Json, logprobs.is_some()),
                ("sample", Integer, n.is_some()),
            ],
            #[cfg(feature = "api")]
            Task::Batch(_) => {
                vec![("id", Text, true), ("custom_id", Text, true), ("response", Json, true), ("error", Json, true)]
            }
        };
        let places = places.iter().map(|&name| (name, if name == "file" { Text } else { Integer }, true));
        let given = own.into_iter().chain(places).filter(|(_, _, is_given)| *is_given);
        let mut columns: Vec<_> = given.map(|(name, holds, _)| Column::new(name, holds)).collect();
        for (name, field) in self.kept() {
            if columns.iter().any(|column| column.name == name) {
                let advice =
                    format!("the results have a column of that name already; rename it, as in own_{name}={field}");
                return Err(Error::invalid(format!("--keep {name}: {advice}")));
            }
            columns.push(Column::new(name, Kept(field.into())));
        }
        Ok(columns)
    }

    /// The columns of [`run_on_list`](Self::run_on_list).
    pub fn columns(&self) -> Result<Vec<Column>> {
        self.columns_with(&["record"])
    }

    /// With the labels of a model that has its own.
    pub(super) fn for_model(&self, model: &crate::LanguageModel) -> Result<Self> {
        let task = match (&self.task, model.classifier()) {
            (Task::Classify(given), Some(own)) if !given.is_empty() && *given != own.labels => {
                return Err(Error::invalid(format!("this model has its own labels, {}; give none", list(&own.labels))));
            }
            (Task::Classify(_) | Task::Tag, Some(own)) if own.labelled == Labelled::Tokens => Task::Tag,
            (Task::Classify(_), Some(own)) => Task::Classify(own.labels.clone()),
            (Task::Tag, _) => return Err(Error::invalid("this model has no head that labels tokens")),
            (task @ Task::Embed(_), _) => task.clone(),
            (task, _) => model.check_predicts().map(|()| task.clone())?,
        };
        Ok(Self { task, ..self.clone() })
    }

    /// Each kept column's name, and the field that it comes from.
    pub(super) fn kept(&self) -> impl Iterator<Item = (&str, &str)> {
        self.keep.iter().map(|name| name.split_once('=').unwrap_or((name, name)))
    }

    /// Labels, a scored reply and a schema's answer come straight after the prompt, unless the user says otherwise.
    pub(super) fn thinks(&self) -> Option<bool> {
        let is_free = matches!(&self.task, Task::Generate(options) if options.schema.is_none());
        self.thinking.or((!is_free).then_some(false))
    }

    /// Whether it answers requests, of which a bad one gets a result that says so.
    pub(super) fn is_batch(&self) -> bool {
        #[cfg(feature = "api")]
        return matches!(self.task, Task::Batch(_));
        #[cfg(not(feature = "api"))]
        false
    }

    /// Refuses what makes no sense, and options that would do nothing.
    pub(super) fn check(&self) -> Result<()> {
        self.shard.map(Shard::checked).transpose()?;
        limits::positive("--truncate", self.truncate.unwrap_or(1), usize::MAX)?;
        limits::positive("--streams", self.streams, usize::MAX)?;
        let is_chat = self.system.is_some() || self.user.is_some();
        Err(Error::invalid(match &self.task {
            _ if self.resume && self.output.is_none() => "--resume needs --output",
            _ if self.is_batch()
                && (is_chat || self.field.is_some() || self.thinking.is_some() || self.truncate.is_some()) =>
            {
                "a batch's requests have their own prompts and settings"
            }
            Task::Score(Scoring { context_field: Some(_), .. }) if is_chat => {
                "--context-field does not go with --system or --user; put the context in the template"
            }
            Task::Score(_) => return Ok(()),
            _ if self.user.is_some() && self.field.is_some() => {
                "--field does not go with --user, whose template names the fields"
            }
            Task::Classify(_) if self.thinking == Some(true) => {
                "a label begins the reply, so it cannot follow thinking"
            }
            Task::Generate(options) if options.special && is_chat => {
                "--special is for plain prompts, not conversations"
            }
            Task::Generate(options) => return limits::positive("--n", options.n.unwrap_or(1), MAX_SAMPLES),
            _ => return Ok(()),
        }))
    }
}

const MAX_SAMPLES: usize = 1024;

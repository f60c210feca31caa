//! The fields that chats and completions share.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    Input, Prompt, Sampling, Task,
    error::{ApiError, Result},
    routes::Server,
};

const MAX_CHOICES: usize = 128;
const MAX_ALTERNATIVES: usize = 20;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// `top_k`, `min_p` and `repetition_penalty` are not OpenAI's, but other servers have them.
#[derive(Deserialize)]
pub(crate) struct Options {
    temperature: Option<f32>,
    top_p: Option<f32>,
    /// 0 and −1 turn it off.
    top_k: Option<i64>,
    min_p: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    seed: Option<i64>,
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    stop: Option<Stop>,
    n: Option<usize>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    logit_bias: Option<Map<String, Value>>,
    pub response_format: Option<Value>,
}

impl Options {
    pub fn is_streamed(&self) -> bool {
        self.stream == Some(true)
    }

    pub fn includes_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }

    pub fn max_tokens(&self) -> Option<usize> {
        self.max_completion_tokens.or(self.max_tokens)
    }

    pub fn choices(&self) -> Result<usize> {
        let choices = Some(self.n.unwrap_or(1)).filter(|n| (1..=MAX_CHOICES).contains(n));
        choices.ok_or_else(|| ApiError::invalid("n", format!("n must be from 1 to {MAX_CHOICES}")))
    }

    /// A task for each choice. A text that reaches the end of the context is cut short there. With `is_thinking`, the
    /// prompt ends inside the model's thinking.
    pub fn tasks(
        &self,
        server: &Server,
        (prompt, is_thinking): (&Prompt, bool),
        default_tokens: usize,
        logprobs: Option<usize>,
    ) -> Result<Vec<Task>> {
        if self.logit_bias.as_ref().is_some_and(|bias| !bias.is_empty()) {
            return Err(ApiError::invalid("logit_bias", "logit_bias is not supported"));
        }
        if logprobs.is_some_and(|alternatives| alternatives > MAX_ALTERNATIVES) {
            return Err(ApiError::invalid("logprobs", format!("a token may have {MAX_ALTERNATIVES} alternatives")));
        }
        let sampling = Sampling {
            temperature: self.temperature,
            // OpenAI takes 0 to mean the likeliest token.
            top_p: self.top_p.map(|top_p| if top_p == 0.0 { f32::MIN_POSITIVE } else { top_p }),
            top_k: self.top_k.map(|top_k| usize::try_from(top_k).ok().filter(|&top_k| top_k > 0).unwrap_or(usize::MAX)),
            min_p: self.min_p,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            repetition_penalty: self.repetition_penalty,
            seed: None,
            max_tokens: self.max_tokens().unwrap_or(default_tokens).min(server.settings.context - prompt.ids.len()),
            stop: match &self.stop {
                Some(Stop::One(stop)) => vec![stop.clone()],
                Some(Stop::Many(stops)) => stops.clone(),
                None => Vec::new(),
            },
            logprobs,
        };
        server
            .backend
            .check(&sampling)
            .map_err(|message| ApiError::new(axum::http::StatusCode::BAD_REQUEST, message))?;
        if logprobs.is_some() {
            server.vocabulary();
        }
        let grammar =
            self.response_format.as_ref().map(|format| server.grammars.compile(server, format)).transpose()?.flatten();
        if grammar.is_some() && !sampling.stop.is_empty() {
            return Err(ApiError::invalid("stop", "a stop string could end the reply before its JSON is whole"));
        }
        let task = |choice: usize| {
            let seed = self.seed.map(|seed| seed.cast_unsigned().wrapping_add(choice as u64));
            let constraint = grammar.as_ref().map(|grammar| grammar.constraint(is_thinking)).transpose()?;
            Ok(Task::Generate(prompt.clone(), Sampling { seed, ..sampling.clone() }, constraint))
        };
        (0..self.choices()?).map(task).collect()
    }
}

/// The field `prompt` of a completion, or `input` of an embedding.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of strings, a list of token ids or a list of such lists")]
pub(crate) enum Inputs {
    Text(String),
    Texts(Vec<String>),
    Ids(Vec<u32>),
    ListsOfIds(Vec<Vec<u32>>),
}

impl Inputs {
    /// There is at least one.
    pub fn into_list(self, param: &str, markers: bool) -> Result<Vec<Input>> {
        let list: Vec<_> = match self {
            Self::Text(text) => vec![Input::Text { text, markers }],
            Self::Texts(texts) => texts.into_iter().map(|text| Input::Text { text, markers }).collect(),
            Self::Ids(ids) => vec![Input::Ids(ids)],
            Self::ListsOfIds(lists) => lists.into_iter().map(Input::Ids).collect(),
        };
        if list.is_empty() { Err(ApiError::invalid(param, format!("{param} is an empty list"))) } else { Ok(list) }
    }
}

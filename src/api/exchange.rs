//! A checked request, with all that is needed to answer it.

use std::{fmt, time::SystemTime};

use serde_json::Value;

use super::{error::ApiError, route::Route};
use crate::{
    Engine, Result,
    conversation::Turn,
    text::{Logprobs, TextModel},
};

/// A request that is ready for a [`Runner`](super::Runner).
pub struct Exchange {
    /// A generation for each choice. Those of one prompt are adjacent.
    pub(super) turns: Vec<Turn>,
    pub(super) choices_per_prompt: usize,
    pub(super) responder: Box<dyn Responder>,
    pub(super) is_streamed: bool,
    /// Whether the responder has something to [read](Responder::read).
    pub(super) must_read: bool,
    pub(super) embedded_tokens: usize,
    /// The most that the answer's log-probabilities or vectors take.
    #[cfg_attr(not(feature = "serve"), expect(dead_code))]
    pub(crate) bulk_bytes: usize,
}

/// Writes the answer of one route. Events are appended to `out`, as server-sent events.
pub(super) trait Responder: Send {
    /// Does a piece of the work that comes before any generation, and returns whether there is more.
    fn read(&mut self, _: &TextModel, _: &Engine) -> Result<bool> {
        Ok(false)
    }

    /// The first events of a stream.
    fn begin(&mut self, _: &[Turn], _out: &mut String) {}

    /// The events for what one turn has gained with a token.
    fn advance(&mut self, _index: usize, _: &Turn, _: Option<Logprobs>, _out: &mut String) {}

    /// The last events of a stream.
    fn end(&mut self, _: &[Turn], _: Usage, _out: &mut String) {}

    /// The last events of a stream that has failed.
    fn fail(&mut self, error: &ApiError, out: &mut String) {
        write_event(None, error.body(Route::Chat), out);
    }

    /// The body of an answer that is not streamed.
    fn whole(&mut self, turns: &[Turn], usage: Usage) -> String;
}

/// An answer that is ready.
impl Responder for String {
    fn whole(&mut self, _: &[Turn], _: Usage) -> String {
        std::mem::take(self)
    }
}

/// In tokens. A prompt counts once, however many choices it has.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub prompt: usize,
    /// Those of the prompt that were not read.
    pub cached: usize,
    pub generated: usize,
    /// Those of the generated that are thinking.
    pub thinking: usize,
    pub accepted_drafts: usize,
    pub rejected_drafts: usize,
}

impl Exchange {
    pub(super) fn new(turns: Vec<Turn>, is_streamed: bool, responder: impl Responder + 'static) -> Self {
        let choices_per_prompt = turns.len().max(1);
        Self {
            turns,
            choices_per_prompt,
            responder: Box::new(responder),
            is_streamed,
            must_read: false,
            embedded_tokens: 0,
            bulk_bytes: 0,
        }
    }

    /// Whether the answer comes as server-sent events.
    pub fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    /// How many generations it has.
    pub fn generations(&self) -> usize {
        self.turns.len()
    }

    /// The answer, if it needs no runner.
    #[cfg(feature = "serve")]
    pub(crate) fn ready_answer(&mut self) -> Option<String> {
        (self.turns.is_empty() && !self.must_read).then(|| self.responder.whole(&[], Usage::default()))
    }

    pub(super) fn usage(&self) -> Usage {
        let firsts = || self.turns.iter().step_by(self.choices_per_prompt).filter_map(Turn::completion);
        Usage {
            prompt: firsts().map(|done| done.prompt_tokens).sum(),
            cached: firsts().map(|done| done.cached_tokens).sum(),
            generated: self.turns.iter().filter_map(Turn::completion).map(|done| done.ids.len()).sum(),
            thinking: self.turns.iter().filter_map(Turn::completion).map(|done| done.thinking_tokens).sum(),
            accepted_drafts: self.turns.iter().map(|turn| turn.drafts().accepted).sum(),
            rejected_drafts: self.turns.iter().map(|turn| turn.drafts().rejected).sum(),
        }
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange").field("turns", &self.turns).finish_non_exhaustive()
    }
}

pub(super) fn write_event(name: Option<&str>, data: impl fmt::Display, out: &mut String) {
    out.extend(name.map(|name| format!("event: {name}\n")));
    *out += &format!("data: {data}\n\n");
}

/// An object with one more field, which is JSON already. As a `Value`, that would be ten times as large, and would
/// round long integers.
pub(super) fn with_raw(object: &Value, name: &str, json: &str) -> String {
    let fields = object.to_string();
    format!("{}{}\"{name}\":{json}}}", &fields[..fields.len() - 1], if fields.len() > 2 { "," } else { "" })
}

/// A list of items that are JSON already.
pub(super) fn raw_list(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let add = |list: String, item| {
        let comma = if list.len() > 1 { "," } else { "" };
        list + comma + &format!("{item}")
    };
    items.into_iter().fold("[".into(), add) + "]"
}

/// Seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

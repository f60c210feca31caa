//! What a model is asked, whichever API or program asks it.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{Error, Result, limits};

/// A conversation that waits for the assistant's next message. Messages and tools have the form of OpenAI's chat
/// completions.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Chat {
    /// Each has a `role` and a `content`. The assistant's may have `reasoning_content` and `tool_calls`.
    pub messages: Vec<Value>,
    /// Each is `{"type": "function", "function": {"name": …, "parameters": …}}`, or only the inner object.
    pub tools: Vec<Value>,
    /// Whether the model must call one.
    pub tool_choice: ToolChoice,
    /// With false, the reply ends after its first call.
    pub parallel_tool_calls: Option<bool>,
    /// A JSON schema that the answer keeps to, unless the model calls a tool instead.
    pub schema: Option<Value>,
    /// By default the template decides, except that a schema turns thinking off.
    pub enable_thinking: Option<bool>,
    /// For a template that reads it. `none` turns thinking off, and any other turns it on.
    pub reasoning_effort: Option<String>,
    /// The thinking is closed after this many tokens.
    pub thinking_budget_tokens: Option<usize>,
    /// The model goes on with the last message, and starts no new one.
    pub continue_final_message: bool,
    /// More variables for the chat template.
    pub chat_template_kwargs: Map<String, Value>,
}

/// Whether the model must call a tool. In JSON it is `"auto"`, `"none"`, `"required"` or a function with a name.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(try_from = "Value")]
#[non_exhaustive]
pub enum ToolChoice {
    /// It decides.
    #[default]
    Auto,
    /// It is not shown the tools.
    None,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

impl TryFrom<Value> for ToolChoice {
    type Error = &'static str;

    fn try_from(choice: Value) -> Result<Self, Self::Error> {
        match (choice.as_str(), choice["function"]["name"].as_str().or(choice["name"].as_str())) {
            (Some("auto"), _) => Ok(Self::Auto),
            (Some("none"), _) => Ok(Self::None),
            (Some("required"), _) => Ok(Self::Required),
            (_, Some(name)) => Ok(Self::Named(name.into())),
            _ => Err("it must be auto, none, required, or a function with a name"),
        }
    }
}

impl Chat {
    /// With no tools, and the default settings.
    pub fn new(messages: Vec<Value>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// From an object with this type's fields.
    pub fn from_json(json: &str) -> Result<Self> {
        limits::at_most("the conversation's size in bytes", json.len() as u64, limits::MAX_TEXT_BYTES)?;
        let mut reader = serde_json::Deserializer::from_str(json.trim_start_matches('\u{feff}'));
        let invalid = |error: &dyn ToString| Error::format(format!("not a valid chat: {}", error.to_string()));
        let chat = serde_path_to_error::deserialize(&mut reader).map_err(|error| invalid(&error))?;
        reader.end().map(|()| chat).map_err(|error| invalid(&error))
    }

    /// Adds a message of `system`, `user` or `assistant`.
    #[must_use]
    pub fn with_message(mut self, role: &str, content: &str) -> Self {
        self.messages.push(json!({"role": role, "content": content}));
        self
    }
}

/// Why a chat cannot be answered, with the field that is at fault.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub field: &'static str,
    pub reason: String,
}

impl Refusal {
    pub fn new(field: &'static str, reason: impl ToString) -> Self {
        Self { field, reason: reason.to_string() }
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { field, reason }: Refusal) -> Self {
        Self::invalid(format!("{field}: {reason}"))
    }
}

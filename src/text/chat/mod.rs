//! Lays out conversations with a model's own template, as transformers does.

mod python;

use std::{fmt::Write, ops::RangeInclusive};

use minijinja::{Environment, ErrorKind, Value, context, value::ValueKind};

use super::{TextModel, model::check_text};
use crate::{Error, Result, limits};

/// Unicode's noncharacters, which are meant for a program's own use. One of them goes inside each marker that a message
/// spells, which keeps the tokenizer from seeing it, and is taken out again before the text becomes tokens.
const GUARDS: RangeInclusive<char> = '\u{fdd0}'..='\u{fdef}';

/// The most steps that a template may take.
const FUEL: u64 = 50_000_000;

/// Messages, and any other variables of a chat template.
///
/// ```
/// use linattn::text::Conversation;
///
/// let short = Conversation::new().with_message("system", "Be brief.").with_message("user", "Why is ice cold?");
/// let any = Conversation::from_json(r#"{"messages": [{"role": "user", "content": "Hi"}], "enable_thinking": false}"#)?;
/// # Ok::<(), linattn::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Conversation {
    messages: Vec<Value>,
    variables: Vec<(Value, Value)>,
}

impl Conversation {
    /// Without messages.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a message of `system`, `user` or `assistant`.
    pub fn with_message(mut self, role: &str, content: &str) -> Self {
        self.messages.push(context! { role, content });
        self
    }

    /// From a list of messages, or from an object with one in `messages`. Its other fields, such as `tools`, are the
    /// template's variables. `add_generation_prompt` is true unless it is among them.
    pub fn from_json(json: &str) -> Result<Self> {
        limits::at_most("the conversation's size in bytes", json.len() as u64, limits::MAX_TEXT_BYTES)?;
        let whole: Value = serde_json::from_str(json.trim_start_matches('\u{feff}'))
            .map_err(|error| Error::format(format!("not a valid conversation: {error}")))?;
        let (messages, variables) = match whole.kind() {
            ValueKind::Map => (whole.get_attr("messages").unwrap_or_default(), entries(&whole).collect()),
            _ => (whole, Vec::new()),
        };
        let has_role = |message: &Value| message.get_attr("role").is_ok_and(|role| role.as_str().is_some());
        if messages.kind() != ValueKind::Seq || !items(&messages).all(|message| has_role(&message)) {
            return Err(Error::invalid("messages must be a list of objects, each with a role"));
        }
        let has = |message: &Value, name| message.get_attr(name).is_ok_and(|value| !value.is_undefined());
        if let Some(index) =
            items(&messages).position(|message| !has(&message, "content") && !has(&message, "tool_calls"))
        {
            return Err(Error::invalid(format!("message {index} has neither content nor tool_calls")));
        }
        Ok(Self { messages: items(&messages).collect(), variables })
    }

    fn to_value(&self) -> Value {
        self.variables.iter().cloned().chain([("messages".into(), self.messages.clone().into())]).collect()
    }
}

fn items(value: &Value) -> impl Iterator<Item = Value> {
    value.try_iter().into_iter().flatten()
}

fn entries(map: &Value) -> impl Iterator<Item = (Value, Value)> {
    items(map).map(|key| (key.clone(), map.get_item(&key).unwrap_or_default()))
}

/// `value` with every string in it changed, keys too.
fn map_strings(value: &Value, change: &mut impl FnMut(&str) -> String) -> Value {
    match value.kind() {
        ValueKind::String => change(value.as_str().unwrap_or_default()).into(),
        ValueKind::Seq => items(value).map(|item| map_strings(&item, change)).collect(),
        ValueKind::Map => {
            entries(value).map(|(key, item)| (map_strings(&key, change), map_strings(&item, change))).collect()
        }
        _ => value.clone(),
    }
}

/// Puts `guard` inside each of the `markers` that `text` spells, and inside the start of one at its end, which the
/// next text could complete.
fn guarded(text: &str, markers: &[String], guard: char) -> String {
    let mut firsts: Vec<_> = markers.iter().filter_map(|marker| marker.chars().next()).collect();
    let (mut out, content) = (String::with_capacity(text.len()), text.trim_end());
    firsts.dedup();
    for (at, c) in content.char_indices() {
        out.push(c);
        let begins = |marker: &String| text[at..].starts_with(marker) || marker.starts_with(&content[at..]);
        out.extend(Some(guard).filter(|_| firsts.contains(&c) && markers.iter().any(begins)));
    }
    out + &text[content.len()..]
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&python::to_string(value))?));
    environment.add_filter("string", |value: &Value| python::to_string(value));
    environment.add_filter("tojson", python::to_json);
    let fail = |message: String| Err::<Value, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message));
    environment.add_function("raise_exception", fail);
    environment.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        write!(text, "{}", chrono::Local::now().format(format)).map(|()| text).map_err(minijinja::Error::from)
    });
    environment
}

/// transformers' own tag marks the assistant's text for training, and renders it as it is.
fn without_generation_tags(template: &str) -> String {
    let ends = ["{% ", "{%- "].into_iter().flat_map(|open| [" %}", " -%}"].map(|close| (open, close)));
    ends.fold(template.into(), |template, (open, close)| {
        let tag = |name| format!("{open}{name}{close}");
        template.replace(&tag("generation"), &tag("if true")).replace(&tag("endgeneration"), &tag("endif"))
    })
}

impl TextModel {
    /// The prompt that the model's template makes of a conversation. It ends where the assistant begins.
    ///
    /// In this text, a marker that a message spells looks like one that the template wrote. To keep the two apart,
    /// generate from the conversation itself.
    pub fn apply_chat_template(&self, conversation: &Conversation) -> Result<String> {
        self.render(&conversation.to_value())
    }

    fn render(&self, variables: &Value) -> Result<String> {
        let no_template = || Error::invalid("the model has no chat template, so it only continues plain text");
        let template = without_generation_tags(self.chat_template().ok_or_else(no_template)?);
        // Jinja reads every kind of line end as a line feed.
        let template = template.replace("\r\n", "\n").replace('\r', "\n");
        let declared = &self.tokenizer.declared;
        let spelling =
            |id: Option<u32>| id.and_then(|id| self.tokenizer.spelling(id)).map_or(Value::UNDEFINED, Value::from);
        let defaults = context! {
            add_generation_prompt => true,
            bos_token => spelling(declared.bos),
            eos_token => spelling(declared.eos.as_ref().and_then(|eos| eos.ids.first().copied())),
            tools => (),
            documents => (),
        };
        let variables: Value = entries(&defaults).chain(entries(variables)).collect();
        let failed = |error: minijinja::Error| {
            Error::invalid(format!(
                "the chat template failed: {}",
                error.detail().map_or(error.to_string(), String::from)
            ))
        };
        environment().render_str(&template, variables).map_err(failed)
    }

    /// Markers that the template writes are special tokens. Those that the conversation spells are text.
    pub(super) fn encode_chat(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        let (variables, mut unused) = (conversation.to_value(), Vec::from_iter(GUARDS));
        map_strings(&variables, &mut |text| {
            text.chars().filter(|c| GUARDS.contains(c)).for_each(|c| unused.retain(|guard| *guard != c));
            String::new()
        });
        let &guard =
            unused.first().ok_or_else(|| Error::invalid("the conversation has all of Unicode's noncharacters"))?;
        let markers = self.tokenizer.markers();
        let prompt = self.render(&map_strings(&variables, &mut |text| guarded(text, &markers, guard)))?;
        check_text(&prompt)?;
        self.tokenizer.encode_guarded(&prompt, guard)
    }

    /// The ids that the conversation's next prompt will start with, whatever the user says after this reply.
    pub(super) fn start_of_next_turn(&self, conversation: Conversation, reply: &str) -> Result<Vec<u32>> {
        let conversation = conversation.with_message("assistant", reply);
        let [one, other] = ["a", "0"].map(|text| self.encode_chat(&conversation.clone().with_message("user", text)));
        Ok(one?.into_iter().zip(other?).take_while(|(a, b)| a == b).map(|(id, _)| id).collect())
    }
}

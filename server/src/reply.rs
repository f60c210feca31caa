//! Divides a model's reply, as it comes, into its thinking, its answer and its calls of tools.

use std::{mem, sync::Arc};

use serde_json::{Map, Value};

/// The start and the end of each.
pub(crate) const THINKING: [&str; 2] = ["<think>", "</think>"];
const CALL: [&str; 2] = ["<tool_call>", "</tool_call>"];

#[derive(Debug, PartialEq)]
pub(crate) enum Part {
    Reasoning(String),
    Content(String),
    /// The arguments are a JSON object.
    Call {
        name: String,
        arguments: String,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// Thinking may yet begin.
    Start,
    Thinking,
    Answer,
    Call,
}

pub(crate) struct Reply {
    /// Without any, a call is only text.
    tools: Arc<[Value]>,
    place: Place,
    /// What cannot be placed until more has come.
    held: String,
    /// White space beside a marker belongs to neither side.
    follows_marker: bool,
    pub calls: usize,
}

impl Reply {
    pub fn new(is_thinking: bool, tools: Arc<[Value]>) -> Self {
        let place = if is_thinking { Place::Thinking } else { Place::Start };
        Self { tools, place, held: String::new(), follows_marker: is_thinking, calls: 0 }
    }

    /// The parts that `text` completes. With `is_last`, nothing is held back.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Part> {
        self.held += text;
        let mut parts = Vec::new();
        loop {
            if self.follows_marker {
                self.held = self.held.trim_start().into();
                self.follows_marker = self.held.is_empty();
            }
            let next = match self.place {
                Place::Start if self.held.trim_start().starts_with(THINKING[0]) => {
                    self.cut(THINKING[0]).map(|_| Place::Thinking)
                }
                Place::Start => (is_last || !THINKING[0].starts_with(self.held.trim_start())).then_some(Place::Answer),
                Place::Thinking => {
                    self.text_before(Some(THINKING[1]), is_last, Part::Reasoning, &mut parts).then_some(Place::Answer)
                }
                Place::Answer => {
                    let marker = Some(CALL[0]).filter(|_| !self.tools.is_empty());
                    self.text_before(marker, is_last, Part::Content, &mut parts).then_some(Place::Call)
                }
                Place::Call => match self.cut(CALL[1]) {
                    Some(call) => {
                        let part = parse_call(&call, &self.tools).inspect(|_| self.calls += 1);
                        parts.push(part.unwrap_or_else(|| Part::Content(format!("{}\n{call}{}", CALL[0], CALL[1]))));
                        Some(Place::Answer)
                    }
                    None => {
                        parts.extend(
                            is_last.then(|| Part::Content(format!("{}\n{}", CALL[0], mem::take(&mut self.held)))),
                        );
                        None
                    }
                },
            };
            let Some(next) = next else { return parts };
            self.place = next;
        }
    }

    /// Removes the text up to and with `marker`, if that has come, and returns what was before it.
    fn cut(&mut self, marker: &str) -> Option<String> {
        let (before, after) = self.held.split_once(marker)?;
        let before = before.into();
        (self.held, self.follows_marker) = (after.into(), true);
        Some(before)
    }

    /// Gives out the text that is sure to come before `marker`, and returns whether the marker has come.
    fn text_before(
        &mut self,
        marker: Option<&str>,
        is_last: bool,
        part: fn(String) -> Part,
        parts: &mut Vec<Part>,
    ) -> bool {
        let before = marker.and_then(|marker| self.cut(marker));
        let text = match (&before, marker) {
            (Some(before), _) => before.trim_end().into(),
            (None, Some(marker)) if !is_last => {
                let begun = (1..marker.len()).rev().find(|&len| self.held.ends_with(&marker[..len])).unwrap_or(0);
                let sure = self.held[..self.held.len() - begun].trim_end().len();
                self.held.drain(..sure).collect()
            }
            (None, _) => mem::take(&mut self.held),
        };
        parts.extend(Some(text).filter(|text| !text.is_empty()).map(part));
        before.is_some()
    }
}

/// Qwen3.5 writes a call in tags, and earlier Qwens as JSON.
fn parse_call(text: &str, tools: &[Value]) -> Option<Part> {
    let Some(tags) = text.strip_prefix("<function=") else {
        let call: Value = serde_json::from_str(text).ok()?;
        let arguments = call["arguments"].as_object().map(|_| call["arguments"].to_string())?;
        return Some(Part::Call { name: call["name"].as_str()?.into(), arguments });
    };
    let (name, mut rest) = tags.trim_end().strip_suffix("</function>")?.split_once('>')?;
    let tool = tools.iter().map(|tool| &tool["function"]).find(|function| function["name"] == name);
    let mut arguments = Map::new();
    while !rest.trim().is_empty() {
        let (key, value);
        (key, rest) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        (value, rest) = rest.split_once("</parameter>")?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        let schema = tool.map_or(&Value::Null, |tool| &tool["parameters"]["properties"][key]);
        arguments.insert(key.into(), typed(value.strip_suffix('\n').unwrap_or(value), schema));
    }
    Some(Part::Call { name: name.into(), arguments: Value::Object(arguments).to_string() })
}

/// Tags hold bare text, so only the schema can tell the number 7 from the string "7".
fn typed(text: &str, schema: &Value) -> Value {
    fn allows_string(schema: &Value) -> bool {
        let items = |field: &str| schema[field].as_array().into_iter().flatten();
        schema["type"] == "string"
            || items("type").any(|kind| kind == "string")
            || items("enum").any(Value::is_string)
            || items("anyOf").chain(items("oneOf")).any(allows_string)
    }
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let is_string = schema["type"] == "string" || (allows_string(schema) && json != "null");
    serde_json::from_str(json).ok().filter(|_| !is_string).unwrap_or_else(|| text.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The thinking, the answer and the calls, which must not depend on where the text is cut.
    #[track_caller]
    fn assert_parts(is_thinking: bool, text: &str, expected: [&str; 3]) {
        let properties = json!({"zip": {"type": "string"}, "days": {"type": "integer"}, "dry": {"type": "boolean"}});
        let tools: Arc<[Value]> =
            [json!({"function": {"name": "weather", "parameters": {"properties": properties}}})].into();
        for size in [1, 2, 5, 1000] {
            let (mut reply, chars) = (Reply::new(is_thinking, tools.clone()), Vec::from_iter(text.chars()));
            let mut parts: Vec<_> =
                chars.chunks(size).flat_map(|piece| reply.push(&String::from_iter(piece), false)).collect();
            parts.extend(reply.push("", true));
            let mut found = [const { String::new() }; 3];
            for part in parts {
                match part {
                    Part::Reasoning(text) => found[0] += &text,
                    Part::Content(text) => found[1] += &text,
                    Part::Call { name, arguments } => found[2] += &(name + &arguments),
                }
            }
            assert_eq!(found, expected, "in pieces of {size}");
        }
    }

    #[test]
    fn thinking_is_set_apart() {
        assert_parts(true, "Hm <é\n</think>\n\nYes. ", ["Hm <é", "Yes. ", ""]);
        assert_parts(false, "\n<think>\nHm</think>No", ["Hm", "No", ""]);
        assert_parts(false, " <thin> a <think> b <tool", ["", " <thin> a <think> b <tool", ""]);
        assert_parts(true, "cut sh", ["cut sh", "", ""]);
    }

    #[test]
    fn calls_get_the_types_of_their_schemas() {
        let parameters = [("zip", "1011"), ("days", "3"), ("dry", "True"), ("note", "a\nb")];
        let tags: String =
            parameters.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).concat();
        let call = format!("<tool_call>\n<function=weather>\n{tags}</function>\n</tool_call>");
        let expected = r#"weather{"zip":"1011","days":3,"dry":true,"note":"a\nb"}"#;
        assert_parts(true, &format!("a</think>Wait.\n\n{call}\n{call}\n"), ["a", "Wait.", &expected.repeat(2)]);
        assert_parts(false, r#"<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"#, ["", "", r#"f{"a":1}"#]);
    }

    #[test]
    fn a_broken_call_stays_text() {
        assert_parts(false, "<tool_call>\nnonsense</tool_call>", ["", "<tool_call>\nnonsense</tool_call>", ""]);
        assert_parts(false, "<tool_call>\n<function=wea", ["", "<tool_call>\n<function=wea", ""]);
    }
}

//! `/v1/chat/completions`.

use std::{mem, sync::Arc};

use axum::{body::Body, extract::State, response::Response};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{
    Input, Logprobs,
    error::{ApiError, Result},
    generation::{Choice, new_id, respond},
    options::Options,
    reply::{Part, Reply, THINKING},
    routes::{Server, Shared, parse, read},
};

#[derive(Deserialize)]
struct Request {
    messages: Vec<Map<String, Value>>,
    tools: Option<Vec<Value>>,
    tool_choice: Option<Value>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    reasoning_effort: Option<String>,
    /// More variables for the template, as in vLLM and llama.cpp.
    chat_template_kwargs: Option<Map<String, Value>>,
}

/// Puts a message as templates expect it. Only text is accepted, so nothing is ever fetched.
fn for_template(mut message: Map<String, Value>) -> Result<Value> {
    let invalid = |message: &str| ApiError::invalid("messages", message);
    match message.get("role").and_then(Value::as_str) {
        Some("developer") => message["role"] = "system".into(),
        Some("system" | "user" | "assistant" | "tool") => {}
        _ => return Err(invalid("a message's role must be system, developer, user, assistant or tool")),
    }
    let text = match message.get("content").unwrap_or(&Value::Null) {
        Value::Null if message["role"] == "assistant" => Some(String::new()),
        Value::String(text) => Some(text.clone()),
        Value::Array(parts) => {
            parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text")).collect()
        }
        _ => None,
    };
    message.insert(
        "content".into(),
        text.ok_or_else(|| invalid("a message's content must be text, or parts of type text"))?.into(),
    );
    // The API has a call's arguments as a string of JSON.
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        if let Some(text) = arguments.as_str().map(|text| if text.is_empty() { "{}" } else { text }) {
            *arguments = Value::Object(
                serde_json::from_str(text).map_err(|_| invalid("a tool call's arguments must be a JSON object"))?,
            );
        }
    }
    message.retain(|_, value| !value.is_null());
    Ok(message.into())
}

impl Request {
    fn take_tools(&mut self) -> Result<Vec<Value>> {
        let tools = self.tools.take().unwrap_or_default();
        if !tools.iter().all(|tool| tool["type"] == "function" && tool["function"]["name"].is_string()) {
            return Err(ApiError::invalid("tools", "each tool must be a function with a name"));
        }
        match self.tool_choice.as_ref().map_or(Some("auto"), Value::as_str) {
            Some("auto") => Ok(tools),
            Some("none") => Ok(Vec::new()),
            _ => Err(ApiError::invalid("tool_choice", "tool_choice may only be auto or none")),
        }
    }

    fn into_variables(self, options: &Options, tools: &[Value]) -> Result<String> {
        if self.messages.is_empty() {
            return Err(ApiError::invalid("messages", "there must be at least one message"));
        }
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        let has_format = options.response_format.as_ref().is_some_and(|format| format["type"] != "text");
        if let Some(thinks) = self.reasoning_effort.map(|effort| effort != "none").or(has_format.then_some(false)) {
            variables.entry("enable_thinking").or_insert(thinks.into());
        }
        variables.insert("messages".into(), self.messages.into_iter().map(for_template).collect::<Result<_>>()?);
        variables.insert("tools".into(), Some(tools).filter(|tools| !tools.is_empty()).into());
        Ok(Value::Object(variables).to_string())
    }
}

pub(crate) async fn create(State(server): Shared, body: Body) -> Result<Response> {
    let (options, work, prompt_tokens) = read(&server, body, |server, body: Value| {
        let (options, mut request): (Options, Request) = (parse(&body)?, parse(&body)?);
        server.check_jobs("n", options.choices()?)?;
        let logprobs = (request.logprobs == Some(true)).then(|| request.top_logprobs.unwrap_or(0));
        let tools: Arc<[Value]> = request.take_tools()?.into();
        let prompt = server.encode("messages", Input::Chat(request.into_variables(&options, &tools)?), 1)?;
        let last_tokens = &prompt.ids[prompt.ids.len().saturating_sub(THINKING[0].len() + 2)..];
        let is_thinking = server.backend.decode(last_tokens).trim_end().ends_with(THINKING[0]);
        let tasks = options.tasks(server, (&prompt, is_thinking), usize::MAX, logprobs)?;
        let choice = |_| ChatChoice { reply: Reply::new(is_thinking, tools.clone()), is_new: true };
        let choices = tasks.iter().map(choice).collect();
        Ok((options, (tasks, choices), prompt.ids.len()))
    })
    .await?;
    respond(server, &options, work, prompt_tokens).await
}

struct ChatChoice {
    reply: Reply,
    is_new: bool,
}

fn token_fields(server: &Server, (id, logprob): (u32, f32)) -> Value {
    let bytes = server.token_bytes(id);
    json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes})
}

impl Choice for ChatChoice {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn piece(&mut self, server: &Server, text: &str, logprobs: Option<Logprobs>, finish: Option<&str>) -> Value {
        let mut delta =
            if mem::take(&mut self.is_new) { json!({"role": "assistant", "content": ""}) } else { json!({}) };
        let (first_call, mut calls) = (self.reply.calls, Vec::new());
        for part in self.reply.push(text, finish.is_some()) {
            let mut append =
                |field, text: String| delta[field] = (delta[field].as_str().unwrap_or("").to_owned() + &text).into();
            match part {
                Part::Reasoning(text) => append("reasoning_content", text),
                Part::Content(text) => append("content", text),
                Part::Call { name, arguments } => calls.push(json!({
                    "index": first_call + calls.len(),
                    "id": new_id("call_"),
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                })),
            }
        }
        if !calls.is_empty() {
            delta["tool_calls"] = calls.into();
        }
        let logprobs = logprobs.map(|Logprobs { id, logprob, top }| {
            let mut fields = token_fields(server, (id, logprob));
            fields["top_logprobs"] = top.into_iter().map(|token| token_fields(server, token)).collect();
            json!({"content": [fields], "refusal": null})
        });
        let finish = finish.map(|reason| if reason == "stop" && self.reply.calls > 0 { "tool_calls" } else { reason });
        json!({"delta": delta, "logprobs": logprobs, "finish_reason": finish})
    }

    fn whole(mut joined: Value) -> Value {
        let mut message = joined["delta"].take();
        message["refusal"] = Value::Null;
        if let Some(calls) = message.get_mut("tool_calls").and_then(Value::as_array_mut) {
            calls.iter_mut().filter_map(Value::as_object_mut).for_each(|call| drop(call.shift_remove("index")));
            if message["content"] == "" {
                message["content"] = Value::Null;
            }
        }
        let [index, logprobs, finish] = ["index", "logprobs", "finish_reason"].map(|field| joined[field].take());
        json!({"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish})
    }
}

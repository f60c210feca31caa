//! OpenAI's `/v1/responses`, without stored state.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    chat,
    error::{ApiError, Result},
    exchange::{Exchange, Responder, Usage, now, write_event},
    fields::{parse, schema_of},
    options::Options,
    service::{Names, Service},
};
use crate::{
    conversation::{BlockKind, Chat, Cursor, Finish, Reply, ToolChoice, Turn, list, new_id},
    text::Logprobs,
};

const NAMES: Names = &[("messages", "input"), ("schema", "text.format")];

#[derive(Deserialize)]
struct Request {
    instructions: Option<String>,
    tools: Option<Vec<Value>>,
    tool_choice: Option<ToolChoice>,
    reasoning: Option<Reasoning>,
}

#[derive(Deserialize)]
struct Reasoning {
    effort: Option<String>,
}

pub(super) fn prepare(service: &Service, body: &Value) -> Result<Exchange> {
    let (options, request, settings): (Options, Request, _) = (parse(body)?, parse(body)?, chat::settings(body)?);
    if body["text"]["verbosity"].as_str().is_some_and(|verbosity| verbosity != "medium") {
        return Err(ApiError::invalid("text.verbosity", "it is not supported; ask for it in the instructions"));
    }
    if list(&body["include"]).any(|item| item == "message.output_text.logprobs") {
        return Err(ApiError::invalid("include", "only chat completions give logprobs"));
    }
    let instructions = request.instructions.map(|text| json!({"role": "system", "content": text}));
    let chat = Chat {
        messages: instructions.into_iter().chain(messages(&body["input"])?).collect(),
        tools: request.tools.unwrap_or_default(),
        tool_choice: request.tool_choice.unwrap_or_default(),
        schema: schema_of("text.format", &body["text"]["format"], &body["text"]["format"])?,
        reasoning_effort: request.reasoning.and_then(|reasoning| reasoning.effort).or(settings.reasoning_effort),
        ..settings
    };
    let (turns, _) = service.turns(&chat, &options, None, usize::MAX, NAMES)?;
    let mut head = json!({
        "id": new_id("resp_"), "object": "response", "created_at": now(), "model": service.name, "status": "in_progress",
        "error": null, "incomplete_details": null, "output": [], "usage": null, "store": false,
        "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
    });
    let echoed = [
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "instructions",
        "metadata",
        "temperature",
        "top_p",
        "max_output_tokens",
    ];
    echoed.into_iter().filter(|name| !body[name].is_null()).for_each(|name| head[name] = body[name].clone());
    let responder = ItemResponder { head, item_id: new_id(""), cursor: Cursor::default(), events: 0 };
    Ok(Exchange::new(turns, options.is_streamed(), responder))
}

/// The thinking, the text and the calls of one turn are items of their own, which become one message.
fn messages(input: &Value) -> Result<Vec<Value>> {
    if input.is_string() {
        return Ok(vec![json!({"role": "user", "content": input})]);
    }
    let mut messages = Vec::<Value>::new();
    for item in input.as_array().ok_or_else(|| ApiError::invalid("input", "it must be a string or a list of items"))? {
        let kind = item["type"].as_str().unwrap_or("message");
        if kind == "function_call_output" {
            messages
                .push(json!({"role": "tool", "tool_call_id": item["call_id"], "content": content(&item["output"])?}));
            continue;
        }
        if kind == "message" && item["role"] != "assistant" {
            messages.push(json!({"role": item["role"], "content": content(&item["content"])?}));
            continue;
        }
        if messages.last().is_none_or(|last| last["role"] != "assistant") {
            messages.push(json!({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}));
        }
        let own = messages.last_mut().expect("there is one now");
        let (field, text) = match kind {
            "message" => ("content", content(&item["content"])?),
            "reasoning" if list(&item["content"]).next().is_some() => ("reasoning_content", content(&item["content"])?),
            "reasoning" => ("reasoning_content", content(item.get("summary").unwrap_or(&json!([])))?),
            "function_call" => {
                let function = json!({"name": item["name"], "arguments": item["arguments"]});
                let call = json!({"id": item["call_id"], "type": "function", "function": function});
                own["tool_calls"].as_array_mut().expect("it was made as a list").push(call);
                continue;
            }
            _ => return Err(ApiError::invalid("input", format!("an item of type {kind} is not supported"))),
        };
        if let Value::String(so_far) = &mut own[field] {
            so_far.extend(list(&text).map(|part| &part["text"]).chain([&text]).filter_map(Value::as_str));
        }
    }
    Ok(messages)
}

fn content(content: &Value) -> Result<Value> {
    let Some(parts) = content.as_array() else { return Ok(content.clone()) };
    let part = |part: &Value| match part["text"].as_str().or(part["refusal"].as_str()) {
        Some(text) => Ok(json!({"type": "text", "text": text})),
        None => Err(ApiError::invalid("input", format!("a part of type {} is not text", part["type"]))),
    };
    parts.iter().map(part).collect()
}

struct ItemResponder {
    head: Value,
    /// What the ids of its items have in common.
    item_id: String,
    cursor: Cursor,
    events: usize,
}

impl ItemResponder {
    fn write(&mut self, kind: &str, mut fields: Value, out: &mut String) {
        (fields["type"], fields["sequence_number"]) = (kind.into(), self.events.into());
        self.events += 1;
        write_event(Some(kind), fields, out);
    }

    /// Without `text`, as it is when it begins.
    fn item(&self, index: usize, kind: &BlockKind, text: Option<&str>, status: &str) -> Value {
        let (id, parts) = (format!("{}{index:02}", self.item_id), Vec::from_iter(text.map(|text| part(kind, text))));
        match kind {
            BlockKind::Thinking => {
                json!({"type": "reasoning", "id": format!("rs_{id}"), "summary": [], "content": parts})
            }
            BlockKind::Text => {
                json!({"type": "message", "id": format!("msg_{id}"), "role": "assistant", "status": status, "content": parts})
            }
            BlockKind::Call { id: call_id, name } => json!({
                "type": "function_call", "id": format!("fc_{id}"), "call_id": call_id, "name": name,
                "arguments": text.unwrap_or_default(), "status": status,
            }),
        }
    }

    fn finished_item(&self, reply: &Reply, index: usize) -> Value {
        let is_cut = reply.finish == Some(Finish::Length) && index + 1 == reply.blocks.len();
        let block = &reply.blocks[index];
        self.item(index, &block.kind, Some(&block.text), if is_cut { "incomplete" } else { "completed" })
    }

    /// An event about an item's text. Its `stage` is `delta` or `done`.
    fn write_text(&mut self, index: usize, kind: &BlockKind, stage: &str, text: &str, out: &mut String) {
        let (name, whole, mut fields) = match kind {
            BlockKind::Thinking => ("reasoning_text", "text", json!({"content_index": 0})),
            BlockKind::Text => ("output_text", "text", json!({"content_index": 0, "logprobs": []})),
            BlockKind::Call { name, .. } => ("function_call_arguments", "arguments", json!({"name": name})),
        };
        (fields["item_id"], fields["output_index"]) = (self.item(index, kind, None, "")["id"].take(), index.into());
        fields[if stage == "delta" { stage } else { whole }] = text.into();
        self.write(&format!("response.{name}.{stage}"), fields, out);
    }

    /// An event about the one part of a message, or of thinking. Its `stage` is `added` or `done`.
    fn write_part(&mut self, index: usize, kind: &BlockKind, stage: &str, text: &str, out: &mut String) {
        if !matches!(kind, BlockKind::Call { .. }) {
            let item_id = self.item(index, kind, None, "")["id"].take();
            let fields =
                json!({"item_id": item_id, "output_index": index, "content_index": 0, "part": part(kind, text)});
            self.write(&format!("response.content_part.{stage}"), fields, out);
        }
    }

    /// Closes the item before `next`, if there is one.
    fn close_before(&mut self, reply: &Reply, next: usize, out: &mut String) {
        let Some(index) = next.checked_sub(1) else { return };
        let block = &reply.blocks[index];
        self.write_text(index, &block.kind, "done", &block.text, out);
        self.write_part(index, &block.kind, "done", &block.text, out);
        self.write(
            "response.output_item.done",
            json!({"output_index": index, "item": self.finished_item(reply, index)}),
            out,
        );
    }

    fn response(&self, reply: &Reply, usage: Usage) -> Value {
        let (mut response, is_cut) = (self.head.clone(), reply.finish == Some(Finish::Length));
        response["status"] = if is_cut { "incomplete" } else { "completed" }.into();
        response["incomplete_details"] = is_cut.then(|| json!({"reason": "max_output_tokens"})).into();
        response["output"] = (0..reply.blocks.len()).map(|index| self.finished_item(reply, index)).collect();
        response["usage"] = json!({
            "input_tokens": usage.prompt, "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated, "output_tokens_details": {"reasoning_tokens": usage.thinking},
            "total_tokens": usage.prompt + usage.generated,
        });
        response
    }
}

fn part(kind: &BlockKind, text: &str) -> Value {
    match kind {
        BlockKind::Thinking => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
    }
}

impl Responder for ItemResponder {
    fn begin(&mut self, _: &[Turn], out: &mut String) {
        for kind in ["response.created", "response.in_progress"] {
            self.write(kind, json!({"response": self.head}), out);
        }
    }

    fn advance(&mut self, _: usize, turn: &Turn, _: Option<Logprobs>, out: &mut String) {
        for piece in turn.reply().since(&mut self.cursor) {
            if piece.is_first {
                self.close_before(turn.reply(), piece.index, out);
                let item = self.item(piece.index, piece.kind, None, "in_progress");
                self.write("response.output_item.added", json!({"output_index": piece.index, "item": item}), out);
                self.write_part(piece.index, piece.kind, "added", "", out);
            }
            self.write_text(piece.index, piece.kind, "delta", piece.text, out);
        }
    }

    fn end(&mut self, turns: &[Turn], usage: Usage, out: &mut String) {
        let (reply, response) = (turns[0].reply(), self.response(turns[0].reply(), usage));
        self.close_before(reply, reply.blocks.len(), out);
        let kind = format!("response.{}", response["status"].as_str().unwrap_or_default());
        self.write(&kind, json!({"response": response}), out);
    }

    fn fail(&mut self, error: &ApiError, out: &mut String) {
        let code = if error.status < 500 { "invalid_prompt" } else { "server_error" };
        (self.head["status"], self.head["error"]) = ("failed".into(), json!({"code": code, "message": error.message}));
        self.write("response.failed", json!({"response": self.head}), out);
    }

    fn whole(&mut self, turns: &[Turn], usage: Usage) -> String {
        self.response(turns[0].reply(), usage).to_string()
    }
}

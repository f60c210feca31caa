//! OpenAI's `/v1/chat/completions`.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    choices::Envelope,
    error::{ApiError, Result},
    exchange::{Exchange, Responder, Usage, raw_list, with_raw},
    fields::{parse, schema_of},
    options::{Options, logprobs_bytes},
    service::{Names, Service},
};
use crate::{
    conversation::{BlockKind, Chat, Cursor, Finish, ToolChoice, Turn},
    limits::MAX_REPLY_LOGPROBS,
    text::{Logprobs, TextModel},
};

pub(super) const NAMES: Names = &[("schema", "response_format")];

/// The fields that every API for conversations takes. Most are vLLM's and llama.cpp's.
#[derive(Deserialize)]
struct Settings {
    parallel_tool_calls: Option<bool>,
    reasoning_effort: Option<String>,
    enable_thinking: Option<bool>,
    #[serde(alias = "thinking_token_budget")]
    thinking_budget_tokens: Option<usize>,
    continue_final_message: Option<bool>,
    add_generation_prompt: Option<bool>,
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct Request {
    messages: Vec<Value>,
    tools: Option<Vec<Value>>,
    tool_choice: Option<ToolChoice>,
}

#[derive(Deserialize)]
struct WantedLogprobs {
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
}

/// A chat without messages, tools and schema.
pub(super) fn settings(body: &Value) -> Result<Chat> {
    let settings: Settings = parse(body)?;
    let mut variables = settings.chat_template_kwargs.unwrap_or_default();
    variables.extend(settings.add_generation_prompt.map(|adds| ("add_generation_prompt".into(), adds.into())));
    Ok(Chat {
        parallel_tool_calls: settings.parallel_tool_calls,
        reasoning_effort: settings.reasoning_effort,
        enable_thinking: settings.enable_thinking,
        thinking_budget_tokens: settings.thinking_budget_tokens,
        continue_final_message: settings.continue_final_message == Some(true),
        chat_template_kwargs: variables,
        ..Chat::default()
    })
}

pub(super) fn read(body: &Value) -> Result<Chat> {
    let (Request { messages, tools, tool_choice }, format) = (parse(body)?, &body["response_format"]);
    let schema = schema_of("response_format", format, &format["json_schema"])?;
    let (tools, tool_choice) = (tools.unwrap_or_default(), tool_choice.unwrap_or_default());
    Ok(Chat { messages, tools, tool_choice, schema, ..settings(body)? })
}

pub(super) fn prepare(service: &Service, body: &Value) -> Result<Exchange> {
    let (options, wanted): (Options, WantedLogprobs) = (parse(body)?, parse(body)?);
    let logprobs = (wanted.logprobs == Some(true)).then(|| wanted.top_logprobs.unwrap_or(0));
    if logprobs.is_none() && wanted.top_logprobs.is_some_and(|alternatives| alternatives > 0) {
        return Err(ApiError::invalid("top_logprobs", "it needs logprobs to be true"));
    }
    let choices = options.choices()?;
    let most =
        logprobs.map_or(usize::MAX, |alternatives| MAX_REPLY_LOGPROBS / choices / alternatives.saturating_add(1));
    let (turns, max_tokens) = service.turns(&read(body)?, &options, logprobs, most, NAMES)?;
    let object = if options.is_streamed() { "chat.completion.chunk" } else { "chat.completion" };
    let responder = ChatResponder {
        envelope: Envelope::new(service, &options, "chatcmpl-", object),
        model: service.model.clone(),
        cursors: vec![Cursor::default(); choices],
        has_logprobs: logprobs.is_some(),
    };
    let bulk_bytes = logprobs_bytes(choices * max_tokens, logprobs)?;
    Ok(Exchange { bulk_bytes, ..Exchange::new(turns, options.is_streamed(), responder) })
}

struct ChatResponder {
    envelope: Envelope,
    model: TextModel,
    cursors: Vec<Cursor>,
    has_logprobs: bool,
}

impl ChatResponder {
    fn choice(&self, fields: Value, logprobs: Option<&[Logprobs]>) -> String {
        let token = |id: u32, logprob: f32| {
            let bytes = self.model.tokenizer.bytes(id);
            json!({"token": String::from_utf8_lossy(&bytes), "logprob": logprob, "bytes": bytes})
        };
        let entry = |own: &Logprobs| {
            let top = raw_list(own.top.iter().map(|&(id, logprob)| token(id, logprob)));
            with_raw(&token(own.id, own.logprob), "top_logprobs", &top)
        };
        let logprobs =
            logprobs.map(|all| with_raw(&json!({"refusal": null}), "content", &raw_list(all.iter().map(entry))));
        with_raw(&fields, "logprobs", logprobs.as_deref().unwrap_or("null"))
    }

    fn write_delta(
        &self,
        index: usize,
        delta: Value,
        logprobs: Option<Logprobs>,
        finish: Option<&Finish>,
        out: &mut String,
    ) {
        let fields = json!({"index": index, "delta": delta, "finish_reason": finish.map(Finish::reason)});
        self.envelope.write_chunk(self.choice(fields, logprobs.as_ref().map(std::slice::from_ref)), out);
    }
}

impl Responder for ChatResponder {
    fn begin(&mut self, turns: &[Turn], out: &mut String) {
        (0..turns.len())
            .for_each(|index| self.write_delta(index, json!({"role": "assistant", "content": ""}), None, None, out));
    }

    fn advance(&mut self, index: usize, turn: &Turn, mut logprobs: Option<Logprobs>, out: &mut String) {
        let reply = turn.reply();
        for piece in reply.since(&mut self.cursors[index]) {
            let delta = match piece.kind {
                BlockKind::Thinking => json!({"reasoning_content": piece.text}),
                BlockKind::Text => json!({"content": piece.text}),
                BlockKind::Call { id, name } => {
                    let earlier =
                        reply.blocks[..piece.index].iter().filter(|block| matches!(block.kind, BlockKind::Call { .. }));
                    let mut call = json!({"index": earlier.count(), "function": {"arguments": piece.text}});
                    if piece.is_first {
                        (call["id"], call["type"]) = (json!(id), json!("function"));
                        call["function"]["name"] = json!(name);
                    }
                    json!({"tool_calls": [call]})
                }
            };
            self.write_delta(index, delta, logprobs.take(), None, out);
        }
        if logprobs.is_some() || reply.finish.is_some() {
            self.write_delta(index, json!({}), logprobs, reply.finish.as_ref(), out);
        }
    }

    fn end(&mut self, _: &[Turn], usage: Usage, out: &mut String) {
        self.envelope.end(usage, out);
    }

    fn whole(&mut self, turns: &[Turn], usage: Usage) -> String {
        let choice = |(index, turn): (usize, &Turn)| {
            let (mut message, finish) = (turn.reply().to_message(), turn.reply().finish.as_ref().map(Finish::reason));
            if message["content"] == "" && message.get("tool_calls").is_some() {
                message["content"] = Value::Null;
            }
            message["refusal"] = Value::Null;
            let logprobs = turn.completion().filter(|_| self.has_logprobs).map(|done| &done.logprobs[..]);
            self.choice(json!({"index": index, "message": message, "finish_reason": finish}), logprobs)
        };
        self.envelope.whole(turns.iter().enumerate().map(choice), usage)
    }
}

//! Turns the events of a request's generations into one response, or into a stream of chunks.

use std::{
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Instant,
};

use axum::{
    Json,
    response::{
        IntoResponse, Response, Sse,
        sse::{self, KeepAlive},
    },
};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::{
    Event, Logprobs, Task,
    error::{ApiError, Result},
    options::Options,
    routes::{Server, now},
};

/// How a route writes one of its choices.
pub(crate) trait Choice: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole response, and of a chunk.
    const OBJECTS: [&str; 2];

    /// The next piece of the choice, or its first if nothing has been pushed. `finish` ends it.
    fn piece(&mut self, server: &Server, text: &str, logprobs: Option<Logprobs>, finish: Option<&str>) -> Value;

    /// The choice of a whole response, from its pieces joined together.
    fn whole(joined: Value) -> Value;
}

pub(crate) fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(Instant::now()))
}

/// Strings and lists are appended, and all else is replaced, unless the new value is null.
fn join(whole: &mut Value, piece: Value) {
    match (whole, piece) {
        (Value::Object(whole), Value::Object(piece)) => {
            piece.into_iter().for_each(|(key, value)| join(whole.entry(key).or_insert(Value::Null), value));
        }
        (Value::String(whole), Value::String(piece)) => *whole += &piece,
        (Value::Array(whole), Value::Array(piece)) => whole.extend(piece),
        (_, Value::Null) => {}
        (whole, piece) => *whole = piece,
    }
}

/// The next event of a request whose jobs have not all ended.
pub(crate) async fn next_event(events: &mut UnboundedReceiver<(usize, Event)>) -> Result<(usize, Event)> {
    match events.recv().await {
        Some((_, Event::Failed(message))) => Err(ApiError::internal(message)),
        Some(event) => Ok(event),
        None => Err(ApiError::internal("the model has stopped")),
    }
}

struct Running<C> {
    server: Arc<Server>,
    events: UnboundedReceiver<(usize, Event)>,
    choices: Vec<C>,
    unfinished: usize,
    /// The choices of each prompt. Only the first counts the prompt's tokens.
    per_prompt: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
    /// Until the first token has come.
    queued: Option<Instant>,
}

impl<C: Choice> Running<C> {
    fn piece(&mut self, index: usize, text: &str, logprobs: Option<Logprobs>, finish: Option<&str>) -> Value {
        let mut piece = self.choices[index].piece(&self.server, text, logprobs, finish);
        piece["index"] = index.into();
        piece
    }

    fn first_pieces(&mut self) -> Vec<Value> {
        (0..self.choices.len()).map(|index| self.piece(index, "", None, None)).collect()
    }

    /// None after the last.
    async fn next_piece(&mut self) -> Result<Option<Value>> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let (index, event) = next_event(&mut self.events).await?;
        if let Some(queued) = self.queued.take() {
            let mut metrics = self.server.metrics();
            metrics.first_tokens += 1;
            metrics.first_token_seconds += queued.elapsed().as_secs_f64();
        }
        Ok(Some(match event {
            Event::Text(text, logprobs) => self.piece(index, &text, logprobs, None),
            Event::Finished { is_cut_short, tokens, cached_tokens } => {
                self.finish(tokens, if index % self.per_prompt == 0 { cached_tokens } else { 0 });
                self.piece(index, "", None, Some(if is_cut_short { "length" } else { "stop" }))
            }
            _ => return Err(ApiError::internal("a generation gave another kind of result")),
        }))
    }

    fn finish(&mut self, tokens: usize, cached_tokens: usize) {
        self.unfinished -= 1;
        self.completion_tokens += tokens;
        self.cached_tokens += cached_tokens;
        if self.unfinished == 0 {
            let mut metrics = self.server.metrics();
            metrics.prompt_tokens += self.prompt_tokens;
            metrics.cached_tokens += self.cached_tokens;
            metrics.generated_tokens += self.completion_tokens;
        }
    }

    fn usage(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        })
    }
}

/// Runs a task for each of `choices`, whose prompts have `prompt_tokens` in all.
pub(crate) async fn respond<C: Choice>(
    server: Arc<Server>,
    options: &Options,
    (tasks, choices): (Vec<Task>, Vec<C>),
    prompt_tokens: usize,
) -> Result<Response> {
    let object = C::OBJECTS[usize::from(options.is_streamed())];
    let head = json!({"id": new_id(C::ID_PREFIX), "object": object, "created": now(), "model": server.settings.name});
    let body = move |choices: Vec<Value>, usage: Option<Value>| {
        let mut body = head.clone();
        body["choices"] = choices.into();
        usage.into_iter().for_each(|usage| body["usage"] = usage);
        body
    };
    let mut running = Running {
        events: server.submit(tasks)?,
        server,
        unfinished: choices.len(),
        choices,
        per_prompt: options.choices()?,
        prompt_tokens,
        cached_tokens: 0,
        completion_tokens: 0,
        queued: Some(Instant::now()),
    };
    let mut pieces = running.first_pieces();
    if !options.is_streamed() {
        while let Some(piece) = running.next_piece().await? {
            join(&mut pieces[piece["index"].as_u64().unwrap_or(0) as usize], piece);
        }
        return Ok(Json(body(pieces.into_iter().map(C::whole).collect(), Some(running.usage()))).into_response());
    }

    let includes_usage = options.includes_usage();
    let no_usage = includes_usage.then_some(Value::Null);
    let first: Vec<_> = pieces.into_iter().map(|piece| body(vec![piece], no_usage.clone())).collect();
    let rest = stream::unfold(Some(running), move |running| {
        let (body, no_usage) = (body.clone(), no_usage.clone());
        async move {
            let mut running = running?;
            match running.next_piece().await {
                Ok(Some(piece)) => Some((body(vec![piece], no_usage), Some(running))),
                Ok(None) => includes_usage.then(|| (body(Vec::new(), Some(running.usage())), None)),
                Err(error) => Some((error.body(), None)),
            }
        }
    });
    let lines = stream::iter(first).chain(rest).map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".into()]));
    let events = lines.map(|line| Ok::<_, Infallible>(sse::Event::default().data(line)));
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}

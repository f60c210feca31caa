//! `/v1/completions`.

use std::iter;

use axum::{body::Body, extract::State, response::Response};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{
    Event, Input, Logprobs, Task,
    error::{ApiError, Result},
    generation::{Choice, next_event, respond},
    options::{Inputs, Options},
    routes::{Server, Shared, parse, read},
};

/// OpenAI's default for this route.
const DEFAULT_TOKENS: usize = 16;

#[derive(Deserialize)]
struct Request {
    prompt: Inputs,
    logprobs: Option<usize>,
    echo: Option<bool>,
    best_of: Option<usize>,
    suffix: Option<String>,
}

/// A prompt, and its text if it is to be echoed.
struct Echo {
    ids: Vec<u32>,
    text: Option<String>,
}

struct Prepared {
    options: Options,
    tasks: Vec<Task>,
    prompts: Vec<Echo>,
    /// The alternatives for each token of the prompts, if those are to be scored.
    scored_alternatives: Option<usize>,
}

fn prepare(server: &Server, body: Value) -> Result<Prepared> {
    let (options, request): (Options, Request) = (parse(&body)?, parse(&body)?);
    if request.best_of.is_some_and(|best_of| best_of > 1) {
        return Err(ApiError::invalid("best_of", "best_of is not supported"));
    }
    if request.suffix.is_some_and(|suffix| !suffix.is_empty()) {
        return Err(ApiError::invalid("suffix", "suffix is not supported"));
    }
    let (inputs, echoes) = (request.prompt.into_list("prompt", true)?, request.echo == Some(true));
    server.check_jobs(if inputs.len() > 1 { "prompt" } else { "n" }, inputs.len() * options.choices()?)?;
    let (mut tasks, mut prompts) = (Vec::new(), Vec::new());
    for input in inputs {
        let given = if let Input::Text { text, .. } = &input { Some(text.clone()) } else { None };
        let prompt = server.encode("prompt", input, options.max_tokens().unwrap_or(1).min(1))?;
        tasks.extend(options.tasks(server, (&prompt, false), DEFAULT_TOKENS, request.logprobs)?);
        let text = echoes.then(|| given.unwrap_or_else(|| server.backend.decode(&prompt.ids)));
        prompts.push(Echo { ids: prompt.ids, text });
    }
    Ok(Prepared { options, tasks, prompts, scored_alternatives: request.logprobs.filter(|_| echoes) })
}

pub(crate) async fn create(State(server): Shared, body: Body) -> Result<Response> {
    let Prepared { options, tasks, prompts, scored_alternatives } = read(&server, body, prepare).await?;
    let mut choices: Vec<_> = prompts.iter().map(|_| TextChoice::default()).collect();
    if let Some(alternatives) = scored_alternatives {
        let mut events =
            server.submit(prompts.iter().map(|prompt| Task::Score(prompt.ids.clone(), alternatives)).collect())?;
        for _ in &prompts {
            if let (index, Event::Scored(scores)) = next_event(&mut events).await? {
                // Nothing predicts the first token.
                let tokens =
                    iter::once((prompts[index].ids[0], None)).chain(scores.into_iter().map(|own| (own.id, Some(own))));
                let (choice, Echo { ids, text }) = (&mut choices[index], &prompts[index]);
                let is_hidden = |&&id: &&u32| {
                    let text = text.as_deref().unwrap_or_default().as_bytes();
                    let token = server.vocabulary().tokens.get(id as usize);
                    token.is_some_and(|(spelling, is_special)| *is_special && !text.starts_with(spelling))
                };
                choice.hidden_tokens = ids.iter().take_while(is_hidden).count();
                choice.echoed_logprobs = choice.logprobs(&server, tokens);
            }
        }
    }
    let (prompt_tokens, per_prompt) = (prompts.iter().map(|prompt| prompt.ids.len()).sum(), options.choices()?);
    let echoing = choices.into_iter().zip(prompts).map(|(choice, prompt)| TextChoice { echoed: prompt.text, ..choice });
    let choices = echoing.flat_map(|choice| iter::repeat_n(choice, per_prompt)).collect();
    respond(server, &options, (tasks, choices), prompt_tokens).await
}

#[derive(Clone, Default)]
struct TextChoice {
    /// The prompt, until it has been given out.
    echoed: Option<String>,
    echoed_logprobs: Value,
    /// The characters of the tokens so far.
    offset: usize,
    /// Start tokens that are still to come. The text does not have them.
    hidden_tokens: usize,
}

impl TextChoice {
    fn logprobs(&mut self, server: &Server, tokens: impl Iterator<Item = (u32, Option<Logprobs>)>) -> Value {
        // A token that is not whole characters is written as OpenAI writes it, which keeps it apart from others.
        let spelling = |id| {
            let bytes = server.token_bytes(id);
            let escaped = |_| bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}"));
            String::from_utf8(bytes.into()).unwrap_or_else(escaped)
        };
        let mut columns = [const { Vec::<Value>::new() }; 4];
        for (id, logprobs) in tokens {
            let alternatives = |own: &Logprobs| -> Map<_, _> {
                own.top
                    .iter()
                    .chain([&(id, own.logprob)])
                    .map(|&(id, logprob)| (spelling(id), logprob.into()))
                    .collect()
            };
            let (own, top) = (logprobs.as_ref().map(|own| own.logprob), logprobs.as_ref().map(alternatives));
            let row = [spelling(id).into(), own.into(), top.into(), self.offset.into()];
            columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value));
            if self.hidden_tokens > 0 {
                self.hidden_tokens -= 1;
            } else {
                self.offset += server.token_bytes(id).iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
            }
        }
        let [tokens, token_logprobs, top_logprobs, text_offset] = columns;
        json!({"tokens": tokens, "token_logprobs": token_logprobs, "top_logprobs": top_logprobs, "text_offset": text_offset})
    }
}

impl Choice for TextChoice {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn piece(&mut self, server: &Server, text: &str, logprobs: Option<Logprobs>, finish: Option<&str>) -> Value {
        let logprobs = logprobs.map(|own| self.logprobs(server, iter::once((own.id, Some(own)))));
        let (text, logprobs) =
            (self.echoed.take().unwrap_or_default() + text, logprobs.unwrap_or(self.echoed_logprobs.take()));
        json!({"text": text, "logprobs": logprobs, "finish_reason": finish})
    }

    fn whole(joined: Value) -> Value {
        joined
    }
}

//! OpenAI's `/v1/completions`.

use std::slice;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    choices::Envelope,
    error::{ApiError, Result},
    exchange::{Exchange, Responder, Usage, raw_list, with_raw},
    fields::{Input, Inputs, parse, schema_of},
    options::{Options, logprobs_bytes},
    service::Service,
};
use crate::{
    Batch, Engine, Output, State,
    conversation::{Cursor, Finish, Turn},
    error::check_finite,
    limits::MAX_REQUEST_TOKENS,
    text::{Logprobs, Purpose, Request, Sampling, TextModel},
};

/// OpenAI's default for this route.
const DEFAULT_TOKENS: usize = 16;

/// The tokens that are scored in one step. They are few, because each has a row of logits.
const SCORED_TOKENS: usize = 64;

#[derive(Deserialize)]
struct Fields {
    prompt: Inputs,
    logprobs: Option<usize>,
    echo: Option<bool>,
}

pub(super) fn prepare(service: &Service, body: &Value) -> Result<Exchange> {
    let (options, Fields { prompt, logprobs, echo }): (Options, _) = (parse(body)?, parse(body)?);
    let (inputs, choices, model) = (prompt.into_list("prompt")?, options.choices()?, &service.model);
    service.check_generations(if inputs.len() > 1 { "prompt" } else { "n" }, inputs.len() * choices)?;
    let (mut sampling, format) =
        (options.over(Sampling::new(), model.model().vocab_size(), logprobs)?, &body["response_format"]);
    if let Some(schema) = schema_of("response_format", format, &format["json_schema"])? {
        let grammar = model.json_grammar(&schema.to_string());
        sampling = sampling.with_grammar(grammar.map_err(|error| ApiError::invalid("response_format", error))?);
    }
    let (mut turns, mut echoes, mut prompt_tokens, mut reply_tokens) = (Vec::new(), Vec::new(), 0, 0);
    for input in inputs {
        let (ids, wanted) =
            (service.encode("prompt", &input.prompt())?, options.max_tokens().unwrap_or(DEFAULT_TOKENS));
        let max_tokens = service.room_after("prompt", ids.len(), wanted.min(1))?.min(wanted);
        prompt_tokens += choices * ids.len();
        if prompt_tokens > MAX_REQUEST_TOKENS {
            return Err(ApiError::invalid(
                "prompt",
                format!("the prompts of all choices may have {MAX_REQUEST_TOKENS} tokens"),
            ));
        }
        reply_tokens += choices * (max_tokens + if echo == Some(true) { ids.len() } else { 0 });
        if echo == Some(true) {
            let text = if let Input::Text(text) = input { text } else { model.spell(&ids) };
            echoes.push(Echo { ids: ids.clone(), text, scores: Vec::new() });
        }
        let turn = Turn::plain(Request { ids, sampling: sampling.clone(), purpose: Purpose::Text });
        turns.extend(options.copies(&turn, max_tokens)?);
    }
    let echoed_bytes = choices * echoes.iter().map(|echo| echo.text.len()).sum::<usize>();
    let responder = TextResponder {
        envelope: Envelope::new(service, &options, "cmpl-", "text_completion"),
        model: model.clone(),
        places: vec![Place::default(); turns.len()],
        choices_per_prompt: choices,
        alternatives: logprobs,
        echoes,
        scoring: None,
    };
    Ok(Exchange {
        choices_per_prompt: choices,
        must_read: echo == Some(true) && logprobs.is_some(),
        bulk_bytes: echoed_bytes + logprobs_bytes(reply_tokens, logprobs)?,
        ..Exchange::new(turns, options.is_streamed(), responder)
    })
}

/// A prompt that comes back before its completions.
struct Echo {
    ids: Vec<u32>,
    text: String,
    /// For every token but the first, which nothing predicts.
    scores: Vec<Logprobs>,
}

/// How far a choice has been written.
#[derive(Clone, Copy, Default)]
struct Place {
    cursor: Cursor,
    /// The characters of the tokens so far.
    offset: usize,
}

struct TextResponder {
    envelope: Envelope,
    model: TextModel,
    places: Vec<Place>,
    choices_per_prompt: usize,
    alternatives: Option<usize>,
    echoes: Vec<Echo>,
    /// The stream of the first echo that lacks scores.
    scoring: Option<State>,
}

impl TextResponder {
    /// The next piece of a choice, which is all of it if nothing has been written and the turn has ended.
    fn piece(&mut self, index: usize, turn: &Turn, is_first: bool, drawn: &[Logprobs]) -> String {
        let (place, tokenizer) = (&mut self.places[index], &self.model.tokenizer);
        let echo = self.echoes.get(index / self.choices_per_prompt).filter(|_| is_first);
        let pieces = turn.reply().since(&mut place.cursor);
        let text: String =
            echo.map(|echo| echo.text.as_str()).into_iter().chain(pieces.iter().map(|piece| piece.text)).collect();
        let fields =
            json!({"index": index, "text": text, "finish_reason": turn.reply().finish.as_ref().map(Finish::reason)});
        if self.alternatives.is_none() {
            return with_raw(&fields, "logprobs", "null");
        }

        // Evaluators take the last entry for the generated token's, so an end token has one too.
        let end = turn.completion().and_then(|done| done.end_logprobs.as_ref());
        let scored = echo.into_iter().flat_map(|echo| &echo.scores).chain(drawn).chain(end);
        let tokens: Vec<_> =
            echo.map(|echo| (echo.ids[0], None)).into_iter().chain(scored.map(|own| (own.id, Some(own)))).collect();
        // The text does not have the start tokens.
        let is_hidden = |&&id: &&u32| tokenizer.is_special(id) && !text.as_bytes().starts_with(&tokenizer.bytes(id));
        let hidden = echo.map_or(0, |echo| echo.ids.iter().take_while(is_hidden).count());
        let offsets = raw_list(tokens.iter().enumerate().map(|(at, (id, _))| {
            let (offset, bytes) = (place.offset, if at < hidden { Vec::new() } else { tokenizer.bytes(*id) });
            place.offset += bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
            offset
        }));
        // A token that is not whole characters is written as OpenAI writes it, which keeps it apart from others.
        let spelling = |id| {
            String::from_utf8(tokenizer.bytes(id)).unwrap_or_else(|error| {
                error.as_bytes().iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}"))
            })
        };
        let top = |own: &Logprobs| -> Map<_, _> {
            own.top
                .iter()
                .chain([&(own.id, own.logprob)])
                .map(|&(id, logprob)| (spelling(id), logprob.into()))
                .collect()
        };
        let names = raw_list(tokens.iter().map(|(id, _)| json!(spelling(*id))));
        let own = raw_list(tokens.iter().map(|(_, own)| json!(own.map(|own| own.logprob))));
        let tops = raw_list(tokens.iter().map(|(_, own)| Value::from(own.map(top))));
        let logprobs =
            format!(r#"{{"tokens":{names},"token_logprobs":{own},"top_logprobs":{tops},"text_offset":{offsets}}}"#);
        with_raw(&fields, "logprobs", &logprobs)
    }
}

impl Responder for TextResponder {
    fn read(&mut self, model: &TextModel, engine: &Engine) -> crate::Result<bool> {
        let unscored = self.echoes.iter_mut().find(|echo| echo.scores.len() + 1 < echo.ids.len());
        let Some(Echo { ids, scores, .. }) = unscored else { return Ok(false) };
        let (model, read, alternatives) = (model.model(), scores.len(), self.alternatives.unwrap_or(0));
        let mut state = self.scoring.take().map_or_else(|| model.new_state(), Ok)?;
        let piece = &ids[read..(ids.len() - 1).min(read + SCORED_TOKENS)];
        let logits =
            model.advance(engine, Batch::new(piece, 1, piece.len()), Output::Logits, slice::from_mut(&mut state))?;
        check_finite("the model overflowed: its logits", &logits, 0, &[logits.len()])?;
        let rows = logits.chunks(model.vocab_size()).zip(&ids[read + 1..]);
        scores.extend(rows.map(|(row, &id)| Logprobs::new(engine.kernels, row, id, alternatives)));
        self.scoring = (scores.len() + 1 < ids.len()).then_some(state);
        Ok(true)
    }

    fn begin(&mut self, turns: &[Turn], out: &mut String) {
        for (index, turn) in turns.iter().enumerate() {
            let piece = self.piece(index, turn, true, &[]);
            self.envelope.write_chunk(piece, out);
        }
    }

    fn advance(&mut self, index: usize, turn: &Turn, logprobs: Option<Logprobs>, out: &mut String) {
        let piece = self.piece(index, turn, false, logprobs.as_slice());
        self.envelope.write_chunk(piece, out);
    }

    fn end(&mut self, _: &[Turn], usage: Usage, out: &mut String) {
        self.envelope.end(usage, out);
    }

    fn whole(&mut self, turns: &[Turn], usage: Usage) -> String {
        let whole = |(index, turn): (usize, &Turn)| {
            self.piece(index, turn, true, turn.completion().map_or(&[], |done| &done.logprobs))
        };
        let choices: Vec<_> = turns.iter().enumerate().map(whole).collect();
        self.envelope.whole(choices, usage)
    }
}

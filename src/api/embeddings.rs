//! OpenAI's `/v1/embeddings`: pooled hidden states, scaled to a length of 1 as OpenAI's are.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    error::{ApiError, Result},
    exchange::{Exchange, Responder, Usage, raw_list, with_raw},
    fields::{Input, Inputs, parse},
    service::Service,
};
use crate::{
    Engine,
    conversation::Turn,
    text::{Embedder, Pooling, TextModel},
};

/// OpenAI's limits on a request.
const MAX_INPUTS: usize = 2048;
pub(super) const MAX_TOKENS: usize = 300_000;

/// What a value takes at most, with its text.
const BYTES_PER_VALUE: usize = 20;

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

#[derive(Deserialize)]
struct Request {
    input: Inputs,
    encoding_format: Option<Encoding>,
}

pub(super) fn prepare(service: &Service, body: &Value) -> Result<Exchange> {
    let Request { input, encoding_format } = parse(body)?;
    let too_many =
        || ApiError::invalid("input", format!("a request may have {MAX_INPUTS} inputs and {MAX_TOKENS} tokens"));
    let (inputs, mut texts, mut tokens) = (input.into_list("input")?, Vec::new(), 0);
    if inputs.len() > MAX_INPUTS {
        return Err(too_many());
    }
    for input in inputs {
        let ids = match &input {
            Input::Text(text) if text.is_empty() => return Err(ApiError::invalid("input", "a text is empty")),
            Input::Text(text) => {
                service.model.encode_for_embedding(text).map_err(|error| ApiError::invalid("input", error))?
            }
            Input::Ids(_) => service.encode("input", &input.prompt())?,
        };
        service.room_after("input", ids.len(), 0)?;
        tokens += ids.len();
        texts.push(if tokens > MAX_TOKENS { Err(too_many()) } else { Ok(ids) }?);
    }
    let (count, usage) = (texts.len(), json!({"prompt_tokens": tokens, "total_tokens": tokens}));
    let responder = VectorResponder {
        head: json!({"object": "list", "model": service.name, "usage": usage}),
        embedder: Embedder::new(&service.model, texts, Pooling::default())?,
        encoding: encoding_format.unwrap_or(Encoding::Float),
        count,
    };
    let bulk_bytes = count * service.model.model().d_model() * BYTES_PER_VALUE;
    Ok(Exchange { must_read: true, embedded_tokens: tokens, bulk_bytes, ..Exchange::new(Vec::new(), false, responder) })
}

struct VectorResponder {
    head: Value,
    embedder: Embedder,
    encoding: Encoding,
    count: usize,
}

impl Responder for VectorResponder {
    fn read(&mut self, model: &TextModel, engine: &Engine) -> crate::Result<bool> {
        let tokens = model.model().network.step_tokens(true);
        self.embedder.step(model.model(), engine, tokens).map(|()| !self.embedder.is_done())
    }

    fn whole(&mut self, _: &[Turn], _: Usage) -> String {
        let item = |(index, vector): (usize, &[f32])| {
            let length =
                vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
            let unit = vector.iter().map(|&value| (f64::from(value) / length) as f32);
            let embedding = match self.encoding {
                Encoding::Base64 => {
                    json!(BASE64_STANDARD.encode(Vec::from_iter(unit.flat_map(f32::to_le_bytes)))).to_string()
                }
                Encoding::Float => raw_list(unit.map(|value| format!("{value:?}"))),
            };
            with_raw(&json!({"object": "embedding", "index": index}), "embedding", &embedding)
        };
        let vectors = &self.embedder.vectors;
        with_raw(&self.head, "data", &raw_list(vectors.chunks(vectors.len() / self.count).enumerate().map(item)))
    }
}

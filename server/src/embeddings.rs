//! `/v1/embeddings`: mean-pooled hidden states, scaled to a length of 1 as OpenAI's are.

use axum::{Json, body::Body, extract::State};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Event, Input, Task,
    error::{ApiError, Result},
    generation::next_event,
    options::Inputs,
    routes::{Server, Shared, read},
};

/// OpenAI's limits on a request.
const MAX_INPUTS: usize = 2048;
const MAX_TOKENS: usize = 300_000;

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
    dimensions: Option<usize>,
}

fn prepare(server: &Server, request: Request) -> Result<(Vec<Vec<u32>>, Option<Encoding>)> {
    if request.dimensions.is_some() {
        return Err(ApiError::invalid("dimensions", "the model was not trained to give shorter vectors"));
    }
    let too_many =
        || ApiError::invalid("input", format!("a request may have {MAX_INPUTS} inputs and {MAX_TOKENS} tokens"));
    let (inputs, mut texts, mut tokens) = (request.input.into_list("input", false)?, Vec::new(), 0);
    if inputs.len() > MAX_INPUTS {
        return Err(too_many());
    }
    for input in inputs {
        if matches!(&input, Input::Text { text, .. } if text.is_empty()) {
            return Err(ApiError::invalid("input", "an input is empty"));
        }
        let ids = server.encode("input", input, 0)?.ids;
        tokens += ids.len();
        texts.push(if tokens > MAX_TOKENS { Err(too_many()) } else { Ok(ids) }?);
    }
    Ok((texts, request.encoding_format))
}

pub(crate) async fn create(State(server): Shared, body: Body) -> Result<Json<Value>> {
    let (texts, encoding) = read(&server, body, prepare).await?;
    let (count, tokens) = (texts.len(), texts.iter().map(Vec::len).sum::<usize>());
    let (_, Event::Embedded(vectors)) = next_event(&mut server.submit(vec![Task::Embed(texts)])?).await? else {
        return Err(ApiError::internal("an embedding gave another kind of result"));
    };
    let item = |(index, vector): (usize, &[f32])| {
        let length = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
        let unit = vector.iter().map(|&value| (f64::from(value) / length) as f32);
        let embedding: Value = match encoding {
            Some(Encoding::Base64) => {
                BASE64_STANDARD.encode(unit.flat_map(f32::to_le_bytes).collect::<Vec<_>>()).into()
            }
            _ => unit.collect(),
        };
        json!({"object": "embedding", "index": index, "embedding": embedding})
    };
    let data: Vec<_> = vectors.chunks(vectors.len() / count).enumerate().map(item).collect();
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    Ok(Json(json!({"object": "list", "data": data, "model": server.settings.name, "usage": usage})))
}

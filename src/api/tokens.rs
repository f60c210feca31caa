//! `/tokenize` and `/detokenize`, as vLLM has them.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    chat,
    error::{ApiError, Result},
    exchange::{Exchange, raw_list, with_raw},
    fields::parse,
    service::Service,
};
use crate::{
    limits::MAX_REQUEST_TOKENS,
    text::{EncodeOptions, Sampling},
};

#[derive(Deserialize)]
struct Text {
    /// `content` is llama.cpp's name.
    #[serde(alias = "content")]
    prompt: Option<String>,
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Deserialize)]
struct Tokens {
    tokens: Vec<u32>,
}

pub(super) fn tokenize(service: &Service, body: &Value) -> Result<Exchange> {
    let Text { prompt, add_special_tokens, return_token_strs } = parse(body)?;
    let ids = match (prompt, add_special_tokens) {
        (Some(_), _) if !body["messages"].is_null() => {
            return Err(ApiError::invalid("messages", "there is a prompt too"));
        }
        (Some(text), start) => {
            let options = EncodeOptions::new().with_start(start != Some(false)).with_special(true);
            service.model.encode_with(&text, options).map_err(|error| ApiError::invalid("prompt", error))?
        }
        (None, Some(true)) => {
            return Err(ApiError::invalid("add_special_tokens", "the chat template decides on those"));
        }
        (None, _) => service.turn(&chat::read(body)?, Sampling::new(), chat::NAMES)?.request.ids,
    };
    if ids.len() > MAX_REQUEST_TOKENS {
        return Err(ApiError::invalid("prompt", format!("it has more than the limit of {MAX_REQUEST_TOKENS} tokens")));
    }
    let spell = |&id| json!(service.model.tokenizer.spelling(id));
    let spellings = if return_token_strs == Some(true) { raw_list(ids.iter().map(spell)) } else { "null".into() };
    let head = json!({"count": ids.len(), "max_model_len": service.context});
    Ok(Exchange::new(
        Vec::new(),
        false,
        with_raw(&head, "tokens", &format!("{},\"token_strs\":{spellings}", raw_list(&ids))),
    ))
}

pub(super) fn detokenize(service: &Service, body: &Value) -> Result<Exchange> {
    let Tokens { tokens } = parse(body)?;
    service.model.check_vocabulary(&tokens).map_err(|error| ApiError::invalid("tokens", error))?;
    Ok(Exchange::new(Vec::new(), false, json!({"prompt": service.model.spell(&tokens)}).to_string()))
}

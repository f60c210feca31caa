//! Kimi's `tiktoken.model`. Each line is a token's bytes in Base64, and its id.

use base64::{Engine, prelude::BASE64_STANDARD};

use super::{
    Settings, Tokenizer,
    bpe::{Bpe, Kind, Tokens},
    bytes::char_of,
    declared::Declared,
    families::{KIMI, split_into_words},
    gguf::bpe_pipeline,
};
use crate::{Error, Result, limits, weights::room};

/// From the text of the file, and the `tokenizer_config.json` beside it, which has the markers.
pub(super) fn read(vocabulary: &str, config: &Settings) -> Result<Tokenizer> {
    // The pattern of words is in the model's own Python code, so only this tells whose it is.
    if config.field("tokenizer_class") != "TikTokenTokenizer" {
        return Err(Error::format(
            "this file does not say how to divide a text into words, and only Kimi's way is known; \
             it needs a tokenizer_config.json whose tokenizer_class is \"TikTokenTokenizer\"",
        ));
    }
    room::check("the vocabulary", 16 * vocabulary.len() as u64)?;
    let mut entries = Vec::new();
    for (line, number) in vocabulary.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        let wrong = || Error::format(format!("line {number} is not a token in Base64 and its id"));
        let (spelling, id) = entry(line).ok_or_else(wrong)?;
        entries.push((id, spelling, Kind::Normal));
    }
    limits::positive("the number of tokens", entries.len(), limits::MAX_WIDTH)?;
    for (token, id) in config.added_tokens() {
        entries.push((id, token.content, if token.special { Kind::Control } else { Kind::UserDefined }));
    }
    let len = entries.iter().map(|&(id, ..)| u64::from(id) + 1).max().unwrap_or(0);
    limits::at_most("the number of token ids", len, limits::MAX_WIDTH as u64)?;

    let (mut spellings, mut kinds) = (vec![String::new(); len as usize], vec![Kind::Unused; len as usize]);
    for (id, spelling, kind) in entries {
        if std::mem::replace(&mut kinds[id as usize], kind) != Kind::Unused {
            return Err(Error::format(format!("the token id {id} is there twice")));
        }
        spellings[id as usize] = spelling;
    }
    let mut pipeline = bpe_pipeline(Bpe::by_id(Tokens::new(spellings.iter().map(String::as_bytes), kinds)))?;
    split_into_words(&mut pipeline, &[KIMI])?;
    Ok(Tokenizer::new(pipeline, Declared::default(), None))
}

fn entry(line: &str) -> Option<(String, u32)> {
    let (token, id) = line.trim().split_once(' ')?;
    Some((BASE64_STANDARD.decode(token).ok()?.into_iter().map(char_of).collect(), id.parse().ok()?))
}

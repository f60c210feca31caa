//! Text to ids and back. The tokenizers crate's pipeline serves a `tokenizer.json`, a GGUF file and RWKV's vocabulary.

mod bpe;
mod bytes;
mod declared;
mod families;
mod fingerprint;
mod folder;
mod gguf;
mod longest_match;
mod offsets;
mod settings;
mod stream;
mod tiktoken;
mod vocabulary;
mod windows;
mod world;

use std::sync::OnceLock;

use tokenizers::{
    AddedVocabulary, DecoderWrapper, Encoding, Model, NormalizerWrapper, OffsetType, PostProcessorWrapper,
    PreTokenizer, PreTokenizerWrapper, TokenizerImpl,
};

pub(super) use self::{declared::Choice, settings::Settings, stream::Detokenizer};
use self::{declared::Declared, vocabulary::Vocabulary};
use crate::{Error, Result};

type Pipeline = TokenizerImpl<Vocabulary, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

pub(crate) struct Tokenizer {
    pipeline: Pipeline,
    /// The pipeline's added tokens, but for the special ones: a document that spells "</s>" has not ended.
    plain_tokens: AddedVocabulary,
    pub(super) declared: Declared,
    pub chat_template: Option<String>,
    /// A hash of what it was read from. Stored files hold it, so the same input must always give the same hash.
    source_hash: u128,
    /// Says whether to stop.
    pub interrupt: OnceLock<fn() -> bool>,
}

fn failed(error: tokenizers::Error) -> Error {
    Error::invalid(format!("the tokenizer failed: {error}"))
}

impl Tokenizer {
    fn new(pipeline: Pipeline, declared: Declared, chat_template: Option<String>) -> Self {
        let mut plain_tokens = pipeline.get_added_vocabulary().clone();
        plain_tokens.set_encode_special_tokens(true);
        Self { pipeline, plain_tokens, declared, chat_template, source_hash: 0, interrupt: OnceLock::new() }
    }

    /// Gives `take` the ids of `text`, some thousands at a time. With `special`, the spelling of a special
    /// token is that token. No start token, padding or truncation is applied.
    pub fn encode_in_parts(&self, text: &str, special: bool, take: impl FnMut(&[u32]) -> Result<()>) -> Result<()> {
        windows::encode(text, |text, offsets| self.encode_window(text, special, None, offsets), take)
    }

    pub fn check_interrupt(&self) -> Result<()> {
        if self.interrupt.get().is_some_and(|should_stop| should_stop()) { Err(Error::Interrupted) } else { Ok(()) }
    }

    fn encode_window(&self, text: &str, special: bool, guard: Option<char>, offsets: OffsetType) -> Result<Encoding> {
        self.check_interrupt().and_then(|()| self.encode_whole(text, special, guard, offsets).map_err(failed))
    }

    /// The ids of a text with markers, as if it had no `guard` in it, except that no marker spans one.
    pub fn encode_guarded(&self, text: &str, guard: char) -> Result<Vec<u32>> {
        let (mut ids, guard) = (Vec::new(), text.contains(guard).then_some(guard));
        let encode = |text: &str, offsets| self.encode_window(text, true, guard, offsets);
        windows::encode(text, encode, |part| {
            ids.extend(part);
            Ok(())
        })?;
        Ok(ids)
    }

    /// The spellings of the special tokens, sorted.
    pub fn markers(&self) -> Vec<String> {
        let added = self.plain_tokens.get_added_tokens_decoder().values();
        let mut markers: Vec<_> = added.filter(|token| token.special).map(|token| token.content.clone()).collect();
        markers.sort_unstable();
        markers
    }

    fn encode_whole(
        &self,
        text: &str,
        special: bool,
        guard: Option<char>,
        offsets: OffsetType,
    ) -> tokenizers::Result<Encoding> {
        let added = if special { self.pipeline.get_added_vocabulary() } else { &self.plain_tokens };
        let mut words = added.extract_and_normalize(self.pipeline.get_normalizer(), text);
        if let Some(guard) = guard {
            words.normalize(|part| {
                part.filter(|c| c != guard);
                Ok(())
            })?;
        }
        if let Some(pre_tokenizer) = self.pipeline.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut words)?;
        }
        words.tokenize(|word| self.pipeline.get_model().tokenize(word.get()))?;
        words.into_encoding(None, 0, offsets)
    }

    /// Without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.pipeline.decode(ids, true).map_err(failed)
    }

    /// The token as the vocabulary writes it.
    pub fn spelling(&self, id: u32) -> Option<String> {
        self.pipeline.id_to_token(id)
    }

    /// The token with this spelling. An RWKV config names its end token by its text instead.
    fn id_of(&self, token: &str) -> Option<u32> {
        let by_text = || self.pipeline.token_to_id(&token.bytes().map(bytes::char_of).collect::<String>());
        let is_world = matches!(self.pipeline.get_model(), Vocabulary::World(_));
        let by_spelling = self.pipeline.token_to_id(token);
        if is_world { by_spelling.filter(|&id| self.is_special(id)).or_else(by_text) } else { by_spelling }
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.plain_tokens.get_added_tokens_decoder().get(&id).is_some_and(|token| token.special)
    }

    /// What a token adds to a text, which need not be whole characters. A special token gives its spelling.
    #[allow(dead_code, reason = "some features alone need it")]
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let spelling = self.spelling(id).unwrap_or_default();
        if self.plain_tokens.get_added_tokens_decoder().contains_key(&id) {
            return spelling.into();
        }
        match self.pipeline.get_decoder() {
            Some(DecoderWrapper::ByteLevel(_)) => spelling.chars().map(bytes::byte_of).collect(),
            _ => {
                match spelling.strip_prefix("<0x").and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok())
                {
                    Some(byte) => vec![byte],
                    None => spelling.replace('▁', " ").into(),
                }
            }
        }
    }
}

//! Text to ids and back. The tokenizers crate's pipeline serves both a `tokenizer.json` and a GGUF file.

mod bpe;
mod folder;
mod gguf;
mod stream;
mod vocabulary;
mod windows;

use std::path::Path;

use tokenizers::{
    AddedVocabulary, DecoderWrapper, Encoding, Model, NormalizerWrapper, OffsetType, PostProcessorWrapper,
    PreTokenizer, PreTokenizerWrapper, TokenizerImpl,
};

use self::vocabulary::Vocabulary;
pub(super) use self::{folder::Settings, stream::Detokenizer};
use super::tokens::Declared;
use crate::{Error, Result, weights::gguf::is_gguf};

type Pipeline = TokenizerImpl<Vocabulary, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

pub(super) struct Tokenizer {
    pipeline: Pipeline,
    /// The pipeline's added tokens, but for the special ones: a document that spells "</s>" has not ended.
    plain_tokens: AddedVocabulary,
    pub declared: Declared,
    pub chat_template: Option<String>,
}

fn failed(error: tokenizers::Error) -> Error {
    Error::invalid(format!("the tokenizer failed: {error}"))
}

impl Tokenizer {
    fn new(pipeline: Pipeline, declared: Declared, chat_template: Option<String>) -> Self {
        let mut plain_tokens = pipeline.get_added_vocabulary().clone();
        plain_tokens.set_encode_special_tokens(true);
        Self { pipeline, plain_tokens, declared, chat_template }
    }

    /// From a GGUF file, a `tokenizer.json` by any name, or a folder that has one.
    pub fn load(path: &Path) -> Result<Self> {
        if is_gguf(path) { gguf::load(path) } else { folder::load(path) }
    }

    /// Gives `take` the ids of `text`, some thousands at a time. With `special`, the spelling of a special
    /// token is that token. No start token, padding or truncation is applied.
    pub fn encode_in_parts(&self, text: &str, special: bool, take: impl FnMut(&[u32]) -> Result<()>) -> Result<()> {
        windows::encode(text, |text, offsets| self.encode_whole(text, special, offsets).map_err(failed), take)
    }

    fn encode_whole(&self, text: &str, special: bool, offsets: OffsetType) -> tokenizers::Result<Encoding> {
        let added = if special { self.pipeline.get_added_vocabulary() } else { &self.plain_tokens };
        let mut words = added.extract_and_normalize(self.pipeline.get_normalizer(), text);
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

    pub fn is_special(&self, id: u32) -> bool {
        self.spelling(id).is_some_and(|token| self.plain_tokens.is_special_token(&token))
    }
}

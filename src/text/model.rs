//! A language model with its tokenizer.

use std::{fmt, io, path::Path, slice, sync::Arc};

use tokenizers::Tokenizer;

use crate::{
    Batch, Engine, Error, LanguageModel, Output, Result, State,
    error::in_file,
    files::{model_files, open},
    limits,
};

/// Some tokenizers add a space at the start of a text, and remove it again. This goes before a text
/// that continues another, so that they leave it alone.
const ANCHOR: &str = "\n";

/// A [`LanguageModel`] and a `tokenizer.json`. It is cheap to clone.
///
/// ```no_run
/// use linattn::{Engine, text::{Sampling, TextModel}};
///
/// let (engine, model) = (Engine::new()?, TextModel::load("gla-340M")?);
/// for score in model.score(&engine, &["One document.", "Another."])? {
///     println!("{}", score.perplexity());
/// }
/// for piece in model.generate(&engine, "Once upon a time", &Sampling::new().with_top_p(0.9))? {
///     print!("{}", piece?);
/// }
/// # Ok::<(), linattn::Error>(())
/// ```
#[derive(Clone)]
pub struct TextModel {
    model: LanguageModel,
    tokenizer: Arc<Tokenizer>,
}

fn tokenizer_error(error: tokenizers::Error) -> Error {
    Error::invalid(format!("the tokenizer failed: {error}"))
}

impl TextModel {
    /// Pairs a model with the contents of a `tokenizer.json`, whose padding and truncation are ignored.
    pub fn new(model: LanguageModel, tokenizer_json: &str) -> Result<Self> {
        let mut tokenizer: Tokenizer = (tokenizer_json.trim_start_matches('\u{feff}').parse())
            .map_err(|error| Error::format(format!("not a valid tokenizer: {error}")))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(tokenizer_error)?;
        // A document that spells "</s>" has not ended.
        tokenizer.set_encode_special_tokens(true);
        Ok(Self { model, tokenizer: tokenizer.into() })
    }

    /// [`LanguageModel::load`], and the `tokenizer.json` beside the weights.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::with_tokenizer_at(LanguageModel::load(&path)?, path.as_ref())
    }

    pub(crate) fn with_tokenizer_at(model: LanguageModel, model_path: &Path) -> Result<Self> {
        let path = model_files(model_path)?[1].with_file_name("tokenizer.json");
        in_file(&path, || {
            let (file, len) = open(&path)?;
            limits::at_most("the tokenizer's size in bytes", len, limits::MAX_HEADER_BYTES)?;
            Self::new(model, &io::read_to_string(file)?)
        })
    }

    /// The model, which also makes, saves and loads states.
    pub fn model(&self) -> &LanguageModel {
        &self.model
    }

    /// The ids of a document, after the model's [start token](LanguageModel::bos_token_id) if it has one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.model.bos_token_id().into_iter().chain(self.tokenize(&[text])?).collect())
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids, true).map_err(tokenizer_error)
    }

    /// Continues a stream with `text`. One that has not begun gets the start token first.
    ///
    /// Each text is tokenised by itself, so cut a long one before a space or after a line.
    pub fn read(&self, engine: &Engine, text: &str, state: &mut State) -> Result<()> {
        let mut ids = match self.anchor(state) {
            anchor if anchor.is_empty() => self.tokenize(&[text])?,
            anchor => match self.tokenize(&[ANCHOR, text])?.strip_prefix(&anchor[..]) {
                Some(ids) => ids.to_vec(),
                None => self.tokenize(&[text])?,
            },
        };
        ids.splice(..0, self.model.bos_token_id().filter(|_| state.tokens() == 0));
        if !ids.is_empty() {
            self.model.advance(engine, Batch::new(&ids, 1, ids.len()), Output::LastLogits, slice::from_mut(state))?;
        }
        Ok(())
    }

    /// The ids of [`ANCHOR`], or none if the stream has had no text.
    pub(super) fn anchor(&self, state: &State) -> Vec<u32> {
        let has_text = state.tokens() > u64::from(self.model.bos_token_id().is_some());
        // A tokenizer that cannot spell the anchor does without.
        if has_text { self.tokenize(&[ANCHOR]).unwrap_or_default() } else { Vec::new() }
    }

    /// The last of `parts` is the user's.
    fn tokenize(&self, parts: &[&str]) -> Result<Vec<u32>> {
        let bytes = parts.last().map_or(0, |text| text.len() as u64);
        limits::at_most("the text's size in bytes", bytes, limits::MAX_TEXT_BYTES)?;
        Ok(self.tokenizer.encode_fast(parts.concat(), false).map_err(tokenizer_error)?.get_ids().to_vec())
    }
}

impl fmt::Debug for TextModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TextModel").field("model", &self.model).finish_non_exhaustive()
    }
}

//! A language model with its tokenizer.

use std::{fmt, slice, sync::Arc};

use super::{
    Draft, Sampling,
    derived::Derived,
    embedding_recipe::EmbeddingRecipe,
    tokenizer::{Settings, Tokenizer},
    tokens::TextTokens,
};
use crate::{Batch, Engine, Error, LanguageModel, Output, Result, State, limits};

/// Some tokenizers add a space at the start of a text, and remove it again. This goes before a text
/// that continues another, so that they leave it alone.
const ANCHOR: &str = "\n";

/// How [`TextModel::encode_with`] treats a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct EncodeOptions {
    start: bool,
    special: bool,
}

impl Default for EncodeOptions {
    fn default() -> Self {
        Self { start: true, special: false }
    }
}

impl EncodeOptions {
    /// As for a document: the start token comes first, and all that follows is text.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the model's start token, if it has one, comes first.
    pub fn with_start(self, start: bool) -> Self {
        Self { start, ..self }
    }

    /// Whether the spelling of a special token, such as `<|im_end|>`, is that token. Leave it off for
    /// text that others wrote.
    pub fn with_special(self, special: bool) -> Self {
        Self { special, ..self }
    }
}

/// A [`LanguageModel`] and its tokenizer. It is cheap to clone.
///
/// ```no_run
/// use linattn::{Engine, text::{Sampling, TextModel}};
///
/// let (engine, model) = (Engine::new()?, TextModel::load("SmolLM2-135M-Instruct")?);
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
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) tokens: Arc<TextTokens>,
    pub(crate) derived: Arc<Derived>,
    chat_sampling: Sampling,
    pub(super) embedding: Arc<EmbeddingRecipe>,
    pub(super) draft: Draft,
}

impl TextModel {
    /// Pairs a model with the contents of a `tokenizer.json`, which neither pads nor truncates, as in transformers.
    pub fn new(model: LanguageModel, tokenizer_json: &str) -> Result<Self> {
        Self::from_parts(model, &Settings::default(), Tokenizer::from_json(tokenizer_json)?)
    }

    pub(super) fn from_parts(model: LanguageModel, generation_config: &Settings, tokenizer: Tokenizer) -> Result<Self> {
        let tokens = TextTokens::choose(&model, generation_config, &tokenizer)?.into();
        let chat_sampling = Sampling::from_generation_config(generation_config);
        Ok(Self {
            model,
            tokenizer: tokenizer.into(),
            tokens,
            derived: Arc::default(),
            chat_sampling,
            embedding: Arc::default(),
            draft: Draft::default(),
        })
    }

    /// Has this model and its clones ask `should_stop` often while they tokenise, and between the passes over a list of
    /// texts. If it says so, the call fails with [`Error::Interrupted`]. Only the first such function is kept.
    /// [`EngineBuilder::interrupt`](crate::EngineBuilder::interrupt) does the same within a pass.
    #[must_use]
    pub fn with_interrupt(self, should_stop: fn() -> bool) -> Self {
        self.tokenizer.interrupt.get_or_init(|| should_stop);
        self
    }

    /// Sets how many tokens are drafted in all that it generates. The default is [`Draft::Auto`].
    #[must_use]
    pub fn with_draft(self, draft: Draft) -> Self {
        Self { draft, ..self }
    }

    /// Has the model's draft block follow a stream from now on, unless there are to be no drafts.
    pub(super) fn prepare_for_drafts(&self, state: &mut State) -> Result<()> {
        let network = &self.model.network;
        network.set_drafting(network.streams(1, slice::from_mut(state))?[0], self.draft != Draft::Off)
    }

    /// The model, which also makes, saves and loads states.
    pub fn model(&self) -> &LanguageModel {
        &self.model
    }

    /// What goes before every document and new stream: as a rule one token, or none. The tokenizer's files
    /// decide, so it need not be the [config's](LanguageModel::bos_token_id).
    pub fn start_token_ids(&self) -> &[u32] {
        &self.tokens.start.ids
    }

    /// The tokens at which a generation stops.
    pub fn end_token_ids(&self) -> &[u32] {
        &self.tokens.end.ids
    }

    /// The Jinja source of the template that lays out a conversation for this model.
    pub fn chat_template(&self) -> Option<&str> {
        self.tokenizer.chat_template.as_deref()
    }

    /// A hash of all that lies between a text and its ids: the tokenizer, the start and end tokens, the chat
    /// template and how to embed; and of the recommended sampling. The weights have
    /// [their own](LanguageModel::fingerprint).
    pub fn tokenizer_fingerprint(&self) -> u128 {
        self.tokenizer.fingerprint(self.start_token_ids(), self.end_token_ids())
            ^ self.embedding.fingerprint(&self.tokenizer.declared.appended)
            ^ xxhash_rust::xxh3::xxh3_128(self.chat_sampling.settings().as_bytes())
    }

    /// Whether it says itself how its vectors are made.
    #[cfg(any(feature = "jobs", feature = "cli"))]
    pub(crate) fn has_embedding_recipe(&self) -> bool {
        self.embedding.fingerprint(&self.tokenizer.declared.appended) != 0
    }

    /// The sampling that the model's makers recommend in `generation_config.json` or the GGUF file, with no limit on
    /// the tokens.
    pub fn chat_sampling(&self) -> Sampling {
        self.chat_sampling.clone()
    }

    /// The ids of a document, after the [start token](Self::start_token_ids) if there is one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::new())
    }

    /// The ids of a text that may be less than a document, or may have markers in it.
    pub fn encode_with(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        check_size(text)?;
        let start = if options.start { self.start_token_ids() } else { &[] };
        self.tokenize(start.into(), text, options.special)
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids)
    }

    /// Continues a stream with `text`. One that has not begun gets the start token first.
    ///
    /// Each text is tokenised by itself, so cut a long one before a space or after a line.
    pub fn read(&self, engine: &Engine, text: &str, state: &mut State) -> Result<()> {
        self.read_prompt(engine, &text.into(), state).map(drop)
    }

    /// The ids with which `text` continues a stream of this many `tokens`.
    pub(super) fn encode_after(&self, tokens: u64, text: &str, special: bool) -> Result<Vec<u32>> {
        check_text(text)?;
        let start = if tokens == 0 { self.start_token_ids() } else { &[] };
        match self.has_text(tokens) {
            true => self.tokenize_continuation(text, special),
            false => self.tokenize(start.into(), text, special).map(|ids| self.without_second_start(ids)),
        }
    }

    /// A text with markers may spell its own start token.
    fn without_second_start(&self, mut ids: Vec<u32>) -> Vec<u32> {
        let start = self.start_token_ids();
        let is_marker = |&id: &u32| self.tokenizer.is_special(id);
        if ids.strip_prefix(start).is_some_and(|rest| rest.starts_with(start)) && start.iter().all(is_marker) {
            ids.drain(..start.len());
        }
        ids
    }

    /// Even without ids, it checks that the state is this model's.
    pub(super) fn read_ids(&self, engine: &Engine, ids: &[u32], state: &mut State) -> Result<()> {
        let least = if ids.is_empty() { Output::Hidden } else { Output::LastLogits };
        self.model.advance(engine, Batch::new(ids, 1, ids.len()), least, slice::from_mut(state)).map(drop)
    }

    /// Whether a stream of this many tokens has had more than its start.
    pub(super) fn has_text(&self, tokens: u64) -> bool {
        tokens > self.start_token_ids().len() as u64
    }

    /// The token as the vocabulary writes it.
    #[cfg(feature = "cli")]
    pub(crate) fn spelling(&self, id: u32) -> Option<String> {
        self.tokenizer.spelling(id)
    }

    fn tokenize_continuation(&self, text: &str, special: bool) -> Result<Vec<u32>> {
        // A tokenizer that cannot spell the anchor, or that joins it to the text, does without.
        let anchor = self.tokenize(Vec::new(), ANCHOR, false).unwrap_or_default();
        if !anchor.is_empty() {
            let mut ids = self.tokenize(Vec::new(), &[ANCHOR, text].concat(), special)?;
            if ids.starts_with(&anchor) {
                ids.drain(..anchor.len());
                return Ok(ids);
            }
        }
        self.tokenize(Vec::new(), text, special)
    }

    /// Adds to `ids`.
    fn tokenize(&self, mut ids: Vec<u32>, text: &str, special: bool) -> Result<Vec<u32>> {
        self.tokenizer.encode_in_parts(text, special, |part| {
            ids.extend(part);
            Ok(())
        })?;
        Ok(ids)
    }
}

fn check_size(text: &str) -> Result<()> {
    limits::at_most("the text's size in bytes", text.len() as u64, limits::MAX_TEXT_BYTES)
}

/// Checks a document or a prompt.
pub(super) fn check_text(text: &str) -> Result<()> {
    check_size(text)?;
    check_no_nul(text)
}

/// UTF-16 and UTF-32 without a byte-order mark can pass for UTF-8, with a NUL beside each letter.
pub(crate) fn check_no_nul(text: &str) -> Result<()> {
    let Some(at) = text.find('\0') else { return Ok(()) };
    Err(Error::invalid(format!("the text has a NUL at byte {at}, so it is probably UTF-16 or binary data, not UTF-8")))
}

impl fmt::Debug for TextModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TextModel").field("model", &self.model).finish_non_exhaustive()
    }
}

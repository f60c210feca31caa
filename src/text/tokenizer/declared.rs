//! Which tokens start and end a text, by a tokenizer's own files.

/// Some tokens, perhaps none, and the file that says so.
#[derive(Clone, Debug)]
pub(crate) struct Choice {
    pub ids: Vec<u32>,
    pub source: &'static str,
}

impl Choice {
    pub fn new(ids: impl IntoIterator<Item = u32>, source: &'static str) -> Self {
        Self { ids: ids.into_iter().collect(), source }
    }

    pub fn distinct(mut self) -> Self {
        self.ids.sort_unstable();
        self.ids.dedup();
        self
    }
}

/// What a tokenizer's own files say.
#[derive(Default)]
pub(crate) struct Declared {
    /// What goes before every text.
    pub start: Option<Choice>,
    /// What goes after a text that is read whole, to be embedded or classified.
    pub appended: Vec<u32>,
    /// All that end a generation, which only a GGUF file and an RWKV vocabulary know.
    pub ends: Option<Choice>,
    /// Whether a generation config may add to those.
    pub adds_configured_ends: bool,
    /// The tokens that it calls its first and last, whether or not it adds them.
    pub bos: Option<u32>,
    pub eos: Option<Choice>,
}

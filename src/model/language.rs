//! Language models: token ids in, predictions out.

use std::{borrow::BorrowMut, fmt, sync::Arc};

use super::{Batch, Network, Output, State};
use crate::{Classifier, Engine, Error, Precision, Result, arch::LanguageParts, nn::Stream};

/// A causal language model: a hybrid such as Qwen3.5, or one of flash-linear-attention's. It comes from a folder or
/// from a GGUF file.
///
/// It never changes, so many threads can share one, and clones share their weights. Feeding a stream
/// through [`advance`](Self::advance) in any pieces agrees with [`forward`](Self::forward), up to rounding.
///
/// ```no_run
/// use linattn::{Batch, Engine, LanguageModel, Output};
///
/// let (engine, model) = (Engine::new()?, LanguageModel::load("Qwen3.5-0.8B-Q4_K_M.gguf")?);
/// let mut states = [model.new_state()?];
/// let logits = model.advance(&engine, Batch::new(&[1, 415, 4273], 1, 3), Output::LastLogits, &mut states)?;
/// assert_eq!(logits.len(), model.vocab_size());
/// # Ok::<(), linattn::Error>(())
/// ```
#[derive(Clone)]
pub struct LanguageModel {
    pub(crate) network: Arc<Network>,
    classifier: Option<Arc<Classifier>>,
    bos_token_id: Option<u32>,
    eos_token_ids: Vec<u32>,
}

impl LanguageModel {
    pub(super) fn new(parts: LanguageParts) -> Self {
        let LanguageParts { parts, draft_block, classifier, bos_token_id, eos_token_ids } = parts;
        let network = Network { draft_block, ..Network::new(parts) };
        Self { network: network.into(), classifier: classifier.map(Arc::new), bos_token_id, eos_token_ids }
    }

    /// The config's `model_type`.
    pub fn model_type(&self) -> &str {
        self.network.model_type
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.network.input.vocab_size().expect("a language model has embeddings")
    }

    /// The width of a hidden state.
    pub fn d_model(&self) -> usize {
        self.network.width()
    }

    /// The most tokens that a stream may have. A model whose state has a fixed size has no limit.
    pub fn context_length(&self) -> Option<u64> {
        self.network.context_length
    }

    /// Whether its files have a whole draft block, with which it can guess its own next tokens.
    pub fn has_draft_block(&self) -> bool {
        self.network.draft_block.is_some()
    }

    /// The arithmetic that it runs in.
    pub fn precision(&self) -> Precision {
        self.network.weights.precision
    }

    /// What was odd about its files, though not wrong. A program should show these to its user.
    pub fn warnings(&self) -> &[String] {
        &self.network.weights.warnings
    }

    /// The id that starts a document, if the config names one in the vocabulary. It is never added for you.
    pub fn bos_token_id(&self) -> Option<u32> {
        self.bos_token_id
    }

    /// The ids in the vocabulary that, by the config, end a document.
    pub fn eos_token_ids(&self) -> &[u32] {
        &self.eos_token_ids
    }

    /// The FLOPs of one token's matrix products and recurrence, with the head. It leaves out what chunking adds, and
    /// what softmax layers add for each earlier token.
    pub fn flops_per_token(&self) -> usize {
        self.network.flops_per_token
    }

    /// A hash of the config and the weights. Models with the same one accept each other's states.
    pub fn fingerprint(&self) -> u128 {
        self.network.weights.fingerprint
    }

    /// A stream that is cut at multiples of this many tokens gives the same bits as a whole one, on this engine.
    pub fn chunk_size(&self, engine: &Engine) -> usize {
        self.network.chunk(engine.tuned_for(self.network.tuning_key).chunk_size())
    }

    /// Runs each sequence from its start.
    pub fn forward(&self, engine: &Engine, batch: Batch<'_, u32>, output: Output) -> Result<Vec<f32>> {
        let mut y = self.network.zeroed_output(batch.into(), output)?;
        self.forward_into(engine, batch, output, &mut y).map(|()| y)
    }

    /// [`forward`](Self::forward) into the caller's buffer.
    pub fn forward_into(&self, engine: &Engine, batch: Batch<'_, u32>, output: Output, y: &mut [f32]) -> Result<()> {
        self.run(engine, batch, output, None, y)
    }

    /// Its labels, if it was fine-tuned with a classifier's head in place of the one that predicts tokens.
    pub fn classifier(&self) -> Option<&Classifier> {
        self.classifier.as_deref()
    }

    /// The logits of a [classifier](Self::classifier)'s labels: a row for each sequence, or for each token.
    pub fn label_logits(&self, engine: &Engine, batch: Batch<'_, u32>) -> Result<Vec<f32>> {
        self.classifier().ok_or_else(|| Error::invalid("this model has no classifier's head"))?;
        let mut y = self.network.zeroed_output(batch.into(), self.network.usual_output())?;
        self.network.run(engine, batch.into(), self.network.usual_output(), None, &mut y).map(|()| y)
    }

    /// Fails unless it can give the logits of a next token.
    pub(crate) fn check_predicts(&self) -> Result<()> {
        match (&self.classifier, &self.network.output.head) {
            (Some(_), _) => {
                Err(Error::invalid("this model is a classifier, so it predicts no tokens; it can classify and embed"))
            }
            (_, None) => Err(Error::invalid("this model has no lm_head, so it predicts no tokens; it can only embed")),
            _ => Ok(()),
        }
    }

    /// The state of a stream that has not begun.
    pub fn new_state(&self) -> Result<State> {
        self.network.new_state()
    }

    /// Continues one stream per sequence. `states` holds `State`s or `&mut State`s.
    pub fn advance<S>(
        &self,
        engine: &Engine,
        batch: Batch<'_, u32>,
        output: Output,
        states: &mut [S],
    ) -> Result<Vec<f32>>
    where
        S: BorrowMut<State> + Send,
    {
        let mut y = self.network.zeroed_output(batch.into(), output)?;
        self.advance_into(engine, batch, output, states, &mut y).map(|()| y)
    }

    /// [`advance`](Self::advance) into the caller's buffer. Once each thread has its scratch memory, decoding
    /// with it allocates no buffers, other than pages for the keys and values of softmax layers.
    pub fn advance_into<S>(
        &self,
        engine: &Engine,
        batch: Batch<'_, u32>,
        output: Output,
        states: &mut [S],
        y: &mut [f32],
    ) -> Result<()>
    where
        S: BorrowMut<State> + Send,
    {
        self.run(engine, batch, output, Some(&mut self.network.streams(batch.spans.sequences, states)?), y)
    }

    /// The logits that [`forward`](Self::forward) should give at [`Precision::Exact`], from plain `f64` loops that
    /// share no arithmetic with it. It is far slower.
    pub fn forward_reference(&self, batch: Batch<'_, u32>) -> Result<Vec<f64>> {
        self.network.forward_reference(batch.into())
    }

    fn run(
        &self,
        engine: &Engine,
        batch: Batch<'_, u32>,
        output: Output,
        streams: Option<&mut [&mut Stream]>,
        y: &mut [f32],
    ) -> Result<()> {
        if output != Output::Hidden {
            self.check_predicts()?;
        }
        batch.spans.check(batch.x.len(), 1)?;
        let is_new = |sequence: usize| streams.as_ref().is_none_or(|streams| streams[sequence].tokens == 0);
        let has_no_token = |&sequence: &usize| batch.spans.real_rows(sequence).is_empty() && is_new(sequence);
        if let Some(sequence) = (0..batch.spans.sequences).filter(|_| output.is_pooled()).find(has_no_token) {
            return Err(Error::invalid(format!("sequence {sequence} has had no token, so it has no last logits")));
        }
        self.network.run(engine, batch.into(), output, streams, y)
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LanguageModel")
            .field("model_type", &self.model_type())
            .field("vocab_size", &self.vocab_size())
            .field("d_model", &self.d_model())
            .field("n_layers", &self.network.blocks.len())
            .finish_non_exhaustive()
    }
}

//! Language models: token ids in, predictions out.

use std::{borrow::BorrowMut, fmt, sync::Arc};

use super::{Batch, Stack, State, predict::Prediction, schedule};
use crate::{
    Engine, Error, Linear, Precision, Result,
    arch::{Adjustments, LanguageParts},
    error::{check_len, try_zeros, volume},
    exec::{Exec, Scratch},
    nn::{Stream, Target, work},
};

/// What a [`LanguageModel`] gives. Rows for tokens follow the batch's layout, with zeros for padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// `[tokens, vocab_size]`: the logits of the token that follows each.
    Logits,
    /// `[sequences, vocab_size]`: the logits of the token that follows each sequence. An empty sequence
    /// takes them from its stream, which must have had a token.
    LastLogits,
    /// `[tokens, d_model]`: the hidden states, after the final norm.
    Hidden,
    /// `[tokens]`: the natural log of each token's probability, given the stream before it. A stream's
    /// very first token gets 0. Only a few logits are held at a time.
    LogLikelihoods,
}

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
    pub(crate) model_type: &'static str,
    pub(crate) stack: Arc<Stack>,
    /// `[vocab_size, d_model]`, like the head, which may be the same matrix.
    pub(super) embeddings: Arc<Linear>,
    pub(super) head: Arc<Linear>,
    pub(super) adjustments: Adjustments,
    pub(super) bos_token_id: Option<u32>,
    pub(super) eos_token_ids: Vec<u32>,
}

impl LanguageModel {
    pub(super) fn new(parts: LanguageParts) -> Self {
        let LanguageParts {
            model_type,
            embeddings,
            head,
            adjustments,
            layers,
            context_length,
            bos_token_id,
            eos_token_ids,
        } = parts;
        let stack = Arc::new(Stack { keeps_last_hidden: true, context_length, ..Stack::new(layers) });
        Self { model_type, stack, embeddings, head, adjustments, bos_token_id, eos_token_ids }
    }

    /// The config's `model_type`.
    pub fn model_type(&self) -> &str {
        self.model_type
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.head.outputs()
    }

    /// The width of a hidden state.
    pub fn d_model(&self) -> usize {
        self.head.inputs()
    }

    /// The most tokens that a stream may have. A model whose state has a fixed size has no limit.
    pub fn context_length(&self) -> Option<u64> {
        self.stack.context_length
    }

    /// The arithmetic that it runs in.
    pub fn precision(&self) -> Precision {
        self.stack.weights.precision
    }

    /// What was odd about its files, though not wrong. A program should show these to its user.
    pub fn warnings(&self) -> &[String] {
        &self.stack.weights.warnings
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
        self.stack.flops_per_token + self.head.flops_per_row()
    }

    /// A hash of the config and the weights. Models with the same one accept each other's states.
    pub fn fingerprint(&self) -> u128 {
        self.stack.weights.fingerprint
    }

    /// Runs each sequence from its start.
    pub fn forward(&self, engine: &Engine, batch: Batch<'_, u32>, output: Output) -> Result<Vec<f32>> {
        let mut y = self.zeros(batch, output)?;
        self.forward_into(engine, batch, output, &mut y).map(|()| y)
    }

    /// [`forward`](Self::forward) into the caller's buffer.
    pub fn forward_into(&self, engine: &Engine, batch: Batch<'_, u32>, output: Output, y: &mut [f32]) -> Result<()> {
        self.check_batch(batch)?;
        self.check_and_run(engine, batch, output, None, y)
    }

    /// The state of a stream that has not begun.
    pub fn new_state(&self) -> Result<State> {
        self.stack.new_state()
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
        let mut y = self.zeros(batch, output)?;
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
        self.check_batch(batch)?;
        self.check_and_run(engine, batch, output, Some(&mut self.stack.streams(batch.sequences, states)?), y)
    }

    fn zeros(&self, batch: Batch<'_, u32>, output: Output) -> Result<Vec<f32>> {
        self.check_batch(batch)?;
        try_zeros(volume(&self.output_shape(batch, output)).unwrap_or(usize::MAX))
    }

    fn output_shape(&self, batch: Batch<'_, u32>, output: Output) -> [usize; 2] {
        match output {
            Output::Logits => [batch.rows(), self.vocab_size()],
            Output::LastLogits => [batch.sequences, self.vocab_size()],
            Output::Hidden => [batch.rows(), self.d_model()],
            Output::LogLikelihoods => [batch.rows(), 1],
        }
    }

    pub(super) fn check_batch(&self, batch: Batch<'_, u32>) -> Result<()> {
        batch.check(1)?;
        batch.check_ids(self.vocab_size())
    }

    /// The batch has been checked.
    fn check_and_run(
        &self,
        engine: &Engine,
        batch: Batch<'_, u32>,
        output: Output,
        streams: Option<&mut [&mut Stream]>,
        y: &mut [f32],
    ) -> Result<()> {
        check_len("the output", y.len(), &self.output_shape(batch, output))?;
        let is_new = |sequence: usize| streams.as_ref().is_none_or(|streams| streams[sequence].tokens == 0);
        let has_no_logits = |&sequence: &usize| batch.real_rows(sequence).is_empty() && is_new(sequence);
        if let Some(sequence) = (0..batch.sequences).filter(|_| output == Output::LastLogits).find(has_no_logits) {
            return Err(Error::invalid(format!("sequence {sequence} has had no token, so it has no last logits")));
        }
        let task = Prediction { model: self, output };
        let engine = engine.tuned_for(self.stack.tuning_key);
        engine.run(work(batch.tokens().max(batch.sequences), self.flops_per_token()), |exec| {
            let (_awake, exec) = if self.stack.is_large() { (exec.keep_awake(), exec.awake()) } else { (None, exec) };
            if output != Output::LastLogits {
                return schedule::run(&task, exec, batch, streams, y);
            }
            // All the sequences share one pass over the head.
            let mut hidden = Scratch::new(batch.sequences * self.d_model());
            schedule::run(&task, exec, batch, streams, &mut hidden)?;
            self.head.write(Exec { precision: self.precision(), ..exec }, &hidden, Target::Overwrite(y));
            Ok(())
        })
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LanguageModel")
            .field("model_type", &self.model_type)
            .field("vocab_size", &self.vocab_size())
            .field("d_model", &self.d_model())
            .field("n_layers", &self.stack.blocks.len())
            .finish_non_exhaustive()
    }
}

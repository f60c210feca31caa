//! Language models: token ids in, predictions out.

use std::{borrow::BorrowMut, fmt, sync::Arc};

use super::{Batch, Stack, State, predict::Prediction, schedule};
use crate::{
    Engine, Error, Linear, Result,
    error::{check_len, try_zeros, volume},
    exec::Scratch,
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

/// One of flash-linear-attention's causal language models: `linear_attn`, `gla`, `delta_net` or
/// `gated_deltanet`.
///
/// It never changes, so many threads can share one, and clones share their weights. Feeding a stream
/// through [`advance`](Self::advance) in any pieces agrees with [`forward`](Self::forward), up to rounding.
///
/// ```no_run
/// use linattn::{Batch, Engine, LanguageModel, Output};
///
/// let (engine, model) = (Engine::new()?, LanguageModel::load("gla-340M")?);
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
    pub(super) bos_token_id: Option<u32>,
    pub(super) eos_token_ids: Vec<u32>,
}

impl LanguageModel {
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

    /// The id that starts a document, if the config names one in the vocabulary. It is never added for you.
    pub fn bos_token_id(&self) -> Option<u32> {
        self.bos_token_id
    }

    /// The ids in the vocabulary that, by the config, end a document.
    pub fn eos_token_ids(&self) -> &[u32] {
        &self.eos_token_ids
    }

    /// The FLOPs of one token's matrix products and recurrence, with the head and without what chunking adds.
    pub fn flops_per_token(&self) -> usize {
        self.stack.flops_per_token() + self.head.flops_per_row()
    }

    /// A hash of the config and the weights. Models with the same one accept each other's states.
    pub fn fingerprint(&self) -> u128 {
        self.stack.fingerprint
    }

    /// Runs each sequence from its start.
    pub fn forward(&self, engine: &Engine, batch: Batch<'_, u32>, output: Output) -> Result<Vec<f32>> {
        let mut y = self.zeros(batch, output)?;
        self.forward_into(engine, batch, output, &mut y).map(|()| y)
    }

    /// [`forward`](Self::forward) into the caller's buffer.
    pub fn forward_into(&self, engine: &Engine, batch: Batch<'_, u32>, output: Output, y: &mut [f32]) -> Result<()> {
        self.check_and_run::<State>(engine, batch, output, None, y)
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

    /// [`advance`](Self::advance) into the caller's buffer. Inside [`Engine::install`], decoding with it
    /// allocates nothing once each thread has its scratch memory.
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
        self.check_and_run(engine, batch, output, Some(states), y)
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
        let vocab_size = self.vocab_size();
        for sequence in 0..batch.sequences {
            let ids = &batch.x[batch.real_rows(sequence)];
            if let Some(token) = ids.iter().position(|&id| id as usize >= vocab_size) {
                return Err(Error::TokenId { id: ids[token].into(), position: vec![sequence, token], vocab_size });
            }
        }
        Ok(())
    }

    fn check_and_run<S: BorrowMut<State> + Send>(
        &self,
        engine: &Engine,
        batch: Batch<'_, u32>,
        output: Output,
        states: Option<&mut [S]>,
        y: &mut [f32],
    ) -> Result<()> {
        self.check_batch(batch)?;
        check_len("the output", y.len(), &self.output_shape(batch, output))?;
        states.iter().try_for_each(|states| self.stack.check_states(batch.sequences, states))?;
        let (task, work) = (Prediction { model: self, output }, Stack::work(batch.tokens(), self.flops_per_token()));
        if output != Output::LastLogits {
            engine.run(work, |exec| schedule::run(&task, exec, batch, states, y));
            return Ok(());
        }

        let is_new = |sequence: usize| states.as_ref().is_none_or(|states| states[sequence].borrow().tokens == 0);
        if let Some(sequence) = (0..batch.sequences).find(|&i| batch.real_rows(i).is_empty() && is_new(i)) {
            return Err(Error::invalid(format!("sequence {sequence} has had no token, so it has no last logits")));
        }
        engine.run(work.max(batch.sequences.saturating_mul(self.head.flops_per_row())), |exec| {
            // All the sequences share one pass over the head.
            let mut hidden = Scratch::new(batch.sequences * self.d_model());
            schedule::run(&task, exec, batch, states, &mut hidden);
            self.head.write(exec, &hidden, y);
        });
        Ok(())
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LanguageModel")
            .field("model_type", &self.model_type)
            .field("vocab_size", &self.vocab_size())
            .field("d_model", &self.d_model())
            .field("n_layers", &self.stack.layers.len())
            .finish_non_exhaustive()
    }
}

//! Models of the type `linattn`.

use std::{borrow::BorrowMut, fmt, slice, sync::Arc};

use super::{Batch, Network, State, batch::AnyBatch};
use crate::{
    Config, Engine, Mode, Precision, Result, Tensors,
    error::check_finite,
    nn::{Layer, Mixer},
    weights::LoadOptions,
};

/// A multi-head attention layer, or a stack of residual blocks around such layers. Its [`Config`] may add an input
/// layer and positions before them, and pooling and a head after them.
///
/// The output has a row of [`Config::output_width`] values for each token. With pooling it has one for each sequence:
/// the result for all that its stream has had so far, or zeros if that is nothing.
///
/// It never changes, so many threads can share one. Feeding a stream through any mix of
/// [`advance`](Self::advance) and [`step`](Self::step) agrees with [`forward`](Self::forward), up to
/// rounding. A NaN or an infinity would spoil a stream for good, so those two refuse it. `forward` does
/// not look for one, and one that is there stays in its own sequence.
#[derive(Clone)]
pub struct Model {
    config: Config,
    pub(crate) network: Arc<Network>,
}

impl Model {
    /// A model with Xavier-uniform matrices, unit gains and no biases. A seed gives the same
    /// weights on every machine and in every release.
    pub fn seeded(config: &Config, seed: u64) -> Result<Self> {
        Self::build(config, &Tensors::new(), &LoadOptions::default(), Some(seed))
    }

    /// Builds a model from the tensors whose names start with `prefix`, which may be empty.
    ///
    /// What training wrappers put into names, such as `module.` and `_orig_mod.`, is ignored. A tensor under the
    /// prefix that `config` has no use for is an error.
    pub fn from_tensors(config: &Config, tensors: &Tensors, prefix: &str) -> Result<Self> {
        Self::build(config, tensors, &LoadOptions { prefix: prefix.into(), ..LoadOptions::default() }, None)
    }

    pub(super) fn build(config: &Config, tensors: &Tensors, options: &LoadOptions, seed: Option<u64>) -> Result<Self> {
        Ok(Self { config: config.clone(), network: Network::new(config.build(tensors, options, seed)?).into() })
    }

    /// The arithmetic that it runs in.
    pub fn precision(&self) -> Precision {
        self.network.weights.precision
    }

    /// The architecture.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The FLOPs of one token's matrix products and recurrence, without what chunking adds.
    pub fn flops_per_token(&self) -> usize {
        self.network.flops_per_token
    }

    /// A hash of the config and the weights. Models with the same one accept each other's states.
    pub fn fingerprint(&self) -> u128 {
        self.network.weights.fingerprint
    }

    /// Runs each sequence from its start.
    pub fn forward(&self, engine: &Engine, batch: Batch<'_>) -> Result<Vec<f32>> {
        let mut y = self.zeroed_output(batch.into())?;
        self.forward_into(engine, batch, &mut y).map(|()| y)
    }

    /// [`forward`](Self::forward) into the caller's buffer.
    pub fn forward_into(&self, engine: &Engine, batch: Batch<'_>, y: &mut [f32]) -> Result<()> {
        self.network.run(engine, batch.into(), self.network.usual_output(), None, y)
    }

    /// [`forward`](Self::forward) for a model whose input is an embedding.
    pub fn forward_ids(&self, engine: &Engine, batch: Batch<'_, u32>) -> Result<Vec<f32>> {
        let mut y = self.zeroed_output(batch.into())?;
        self.forward_ids_into(engine, batch, &mut y).map(|()| y)
    }

    /// [`forward_ids`](Self::forward_ids) into the caller's buffer.
    pub fn forward_ids_into(&self, engine: &Engine, batch: Batch<'_, u32>, y: &mut [f32]) -> Result<()> {
        self.network.run(engine, batch.into(), self.network.usual_output(), None, y)
    }

    /// The state of a stream that has not begun. A bidirectional model has none.
    pub fn new_state(&self) -> Result<State> {
        self.network.new_state()
    }

    /// Continues one stream per sequence. `states` holds `State`s or `&mut State`s.
    pub fn advance<S>(&self, engine: &Engine, batch: Batch<'_>, states: &mut [S]) -> Result<Vec<f32>>
    where
        S: BorrowMut<State> + Send,
    {
        let mut y = self.zeroed_output(batch.into())?;
        self.advance_into(engine, batch, states, &mut y).map(|()| y)
    }

    /// [`advance`](Self::advance) into the caller's buffer.
    pub fn advance_into<S>(&self, engine: &Engine, batch: Batch<'_>, states: &mut [S], y: &mut [f32]) -> Result<()>
    where
        S: BorrowMut<State> + Send,
    {
        self.check_finite(batch)?;
        self.network.advance(engine, batch.into(), Some(states), y)
    }

    /// [`advance`](Self::advance) for a model whose input is an embedding.
    pub fn advance_ids<S>(&self, engine: &Engine, batch: Batch<'_, u32>, states: &mut [S]) -> Result<Vec<f32>>
    where
        S: BorrowMut<State> + Send,
    {
        let mut y = self.zeroed_output(batch.into())?;
        self.advance_ids_into(engine, batch, states, &mut y).map(|()| y)
    }

    /// [`advance_ids`](Self::advance_ids) into the caller's buffer.
    pub fn advance_ids_into<S>(
        &self,
        engine: &Engine,
        batch: Batch<'_, u32>,
        states: &mut [S],
        y: &mut [f32],
    ) -> Result<()>
    where
        S: BorrowMut<State> + Send,
    {
        self.network.advance(engine, batch.into(), Some(states), y)
    }

    /// Continues a stream by one token of [`Config::input_width`] values.
    pub fn step(&self, engine: &Engine, x: &[f32], state: &mut State) -> Result<Vec<f32>> {
        let mut y = vec![0.0; self.config.output_width()];
        self.step_into(engine, x, state, &mut y).map(|()| y)
    }

    /// [`step`](Self::step) into the caller's buffer. After a thread's first, it allocates nothing.
    pub fn step_into(&self, engine: &Engine, x: &[f32], state: &mut State, y: &mut [f32]) -> Result<()> {
        self.advance_into(engine, Batch::new(x, 1, 1), slice::from_mut(state), y)
    }

    /// Continues many streams by one token each, which share each pass over the weights. `x` is
    /// `[states.len(), input width]`.
    pub fn step_many<S>(&self, engine: &Engine, x: &[f32], states: &mut [S]) -> Result<Vec<f32>>
    where
        S: BorrowMut<State> + Send,
    {
        self.advance(engine, Batch::new(x, states.len(), 1), states)
    }

    /// [`step_many`](Self::step_many) into the caller's buffer.
    pub fn step_many_into<S>(&self, engine: &Engine, x: &[f32], states: &mut [S], y: &mut [f32]) -> Result<()>
    where
        S: BorrowMut<State> + Send,
    {
        self.advance_into(engine, Batch::new(x, states.len(), 1), states, y)
    }

    /// What [`forward`](Self::forward) should give, from plain `f64` loops that share no arithmetic
    /// with it. It is far slower.
    pub fn forward_reference(&self, batch: Batch<'_>) -> Result<Vec<f64>> {
        self.network.forward_reference(batch.into())
    }

    /// [`forward_reference`](Self::forward_reference) for a model that takes token ids.
    pub fn forward_ids_reference(&self, batch: Batch<'_, u32>) -> Result<Vec<f64>> {
        self.network.forward_reference(batch.into())
    }

    /// For `compat`, whose one layer serves two modes. The fingerprint stays as it is.
    pub(crate) fn set_mode(&mut self, mode: Mode) {
        self.config.attention.mode = mode;
        for branch in Arc::make_mut(&mut self.network).blocks.iter_mut().flat_map(|block| &mut block.branches) {
            if let Layer::Mixer(Mixer::Linear(mixer)) = &mut branch.layer {
                mixer.operator.mode = mode;
            }
        }
    }

    fn zeroed_output(&self, batch: AnyBatch<'_>) -> Result<Vec<f32>> {
        self.network.zeroed_output(batch, self.network.usual_output())
    }

    fn check_finite(&self, batch: Batch<'_>) -> Result<()> {
        self.network.check_batch(batch.into())?;
        let width = self.config.input_width();
        batch.spans.iter().enumerate().try_for_each(|(stream, rows)| {
            let check = |what: &str| {
                check_finite(what, &batch.x[rows.start * width..rows.end * width], 0, &[rows.len(), width])
            };
            // The name is made only when it is needed, since a step must not allocate.
            check("").or_else(|_| check(&format!("the input of stream {stream}")))
        })
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("config", &self.config).finish_non_exhaustive()
    }
}

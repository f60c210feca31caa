//! Whole models: their config, their weights and the state of their streams.

mod assemble;
mod batch;
mod config;
mod reference;
mod schedule;
mod state;

use std::{borrow::BorrowMut, fmt, slice};

pub(crate) use assemble::WeightSource;
pub use batch::Batch;
pub use config::{BlockConfig, Config, MlpKind, NormKind};
#[cfg(feature = "cli")]
pub(crate) use reference::ReferenceState;
pub use state::State;

use crate::{
    AttentionState, Engine, Error, Mode, Norm, Result,
    error::{check_len, try_zeros},
    nn::{Layer, WEIGHT_TRAFFIC_IN_ROWS},
};

/// A multi-head attention layer, or a stack of residual blocks around such layers.
///
/// It never changes, so many threads can share one. Feeding a stream through any mix of
/// [`advance`](Self::advance) and [`step`](Self::step) agrees with [`forward`](Self::forward), up to
/// rounding. Input is not searched for NaNs; one that is there stays in its own sequence.
#[derive(Clone)]
pub struct Model {
    config: Config,
    layers: Vec<Layer>,
    final_norm: Option<Norm>,
    pub(crate) fingerprint: u128,
}

impl Model {
    /// The architecture.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The FLOPs of one token's matrix products and recurrence, without what chunking adds.
    pub fn flops_per_token(&self) -> usize {
        self.layers.len() * self.layers[0].flops_per_token()
    }

    /// Runs each sequence from its start.
    pub fn forward(&self, engine: &Engine, batch: Batch<'_>) -> Result<Vec<f32>> {
        let mut y = try_zeros(batch.x.len())?;
        self.forward_into(engine, batch, &mut y).map(|()| y)
    }

    /// [`forward`](Self::forward) into a buffer as long as the input.
    pub fn forward_into(&self, engine: &Engine, batch: Batch<'_>, y: &mut [f32]) -> Result<()> {
        self.check_batch(batch, y)?;
        engine.run(self.work(batch), |exec| self.run::<State>(exec, batch, None, y));
        Ok(())
    }

    /// The state of a stream that has not begun. A bidirectional model has none.
    pub fn new_state(&self) -> Result<State> {
        self.check_streams()?;
        Ok(self.zero_state())
    }

    /// Continues one stream per sequence. `states` holds `State`s or `&mut State`s.
    pub fn advance<S>(&self, engine: &Engine, batch: Batch<'_>, states: &mut [S]) -> Result<Vec<f32>>
    where
        S: BorrowMut<State> + Send,
    {
        let mut y = try_zeros(batch.x.len())?;
        self.advance_into(engine, batch, states, &mut y).map(|()| y)
    }

    /// [`advance`](Self::advance) into a buffer as long as the input.
    pub fn advance_into<S>(&self, engine: &Engine, batch: Batch<'_>, states: &mut [S], y: &mut [f32]) -> Result<()>
    where
        S: BorrowMut<State> + Send,
    {
        self.check_batch(batch, y)?;
        self.check_states(batch, states)?;
        engine.run(self.work(batch), |exec| self.run(exec, batch, Some(states), y));
        Ok(())
    }

    /// Continues a stream by one token of `d_model` values.
    ///
    /// It stays on the calling thread unless that is in the engine's pool: see [`Engine::install`].
    pub fn step(&self, engine: &Engine, x: &[f32], state: &mut State) -> Result<Vec<f32>> {
        let mut y = vec![0.0; x.len()];
        self.step_into(engine, x, state, &mut y).map(|()| y)
    }

    /// [`step`](Self::step) into the caller's buffer. After a thread's first, it allocates nothing.
    pub fn step_into(&self, engine: &Engine, x: &[f32], state: &mut State, y: &mut [f32]) -> Result<()> {
        let (batch, states) = (Batch::new(x, 1, 1), slice::from_mut(state));
        self.check_batch(batch, y)?;
        self.check_states(batch, states)?;
        self.run(engine.here(), batch, Some(states), y);
        Ok(())
    }

    /// Continues many streams by one token each, which share each pass over the weights. `x` is
    /// `[states.len(), d_model]`.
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

    fn work(&self, batch: Batch<'_>) -> usize {
        batch.tokens().max(WEIGHT_TRAFFIC_IN_ROWS).saturating_mul(self.flops_per_token())
    }

    fn zero_state(&self) -> State {
        let layouts = self.layers.iter().map(|layer| layer.attention.layout);
        let layers = layouts.map(|layout| AttentionState::zeros(layout.value_heads, layout.shape)).collect();
        State { model: self.fingerprint, layers }
    }

    /// `[heads, K, V]` of each layer's state.
    pub(crate) fn state_dims(&self) -> [usize; 3] {
        self.layers[0].attention.layout.state_dims()
    }

    /// The floats that a [`State`] holds.
    #[cfg(feature = "cli")]
    pub(crate) fn state_floats(&self) -> usize {
        let layouts = self.layers.iter().map(|layer| layer.attention.layout);
        layouts.map(|layout| 2 * layout.value_heads * layout.shape.head_len()).sum()
    }

    /// For `compat`, whose one layer serves two modes. The fingerprint stays as it is.
    pub(crate) fn set_mode(&mut self, mode: Mode) {
        self.config.attention.mode = mode;
        self.layers.iter_mut().for_each(|layer| layer.attention.operator.mode = mode);
    }

    pub(crate) fn is_bidirectional(&self) -> bool {
        self.config.attention.mode == Mode::Bidirectional
    }

    pub(crate) fn check_streams(&self) -> Result<()> {
        if self.is_bidirectional() {
            return Err(Error::invalid("a bidirectional model needs whole sequences, so it has no state"));
        }
        Ok(())
    }

    fn check_batch(&self, batch: Batch<'_>, y: &[f32]) -> Result<()> {
        batch.check(self.config.d_model)?;
        check_len("the output", y.len(), &[batch.x.len()])
    }

    fn check_states<S: BorrowMut<State>>(&self, batch: Batch<'_>, states: &[S]) -> Result<()> {
        self.check_streams()?;
        check_len("the states", states.len(), &[batch.sequences])?;
        if states.iter().all(|state| state.borrow().model == self.fingerprint) {
            Ok(())
        } else {
            Err(Error::ForeignState)
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("config", &self.config).finish_non_exhaustive()
    }
}

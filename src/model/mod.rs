//! Whole models: their config, their weights and the state of their streams.

mod assemble;
mod batch;
mod config;
mod fla;
mod language;
mod parts;
mod predict;
mod reference;
mod schedule;
mod stack;
mod state;

use std::{borrow::BorrowMut, fmt, slice};

pub use batch::Batch;
pub use config::{BlockConfig, Config, MlpKind, NormKind};
pub(crate) use fla::LanguageConfig;
pub use language::{LanguageModel, Output};
pub(crate) use parts::{Matrix, WeightSource};
#[cfg(feature = "cli")]
pub(crate) use reference::ReferenceState;
use schedule::{Blocks, Task, Widths};
pub(crate) use stack::Stack;
pub use state::State;

use crate::{
    Engine, Mode, Result,
    error::{check_len, try_zeros},
    exec::Exec,
    nn::{Operator, Pass},
};

/// A multi-head attention layer, or a stack of residual blocks around such layers.
///
/// It never changes, so many threads can share one. Feeding a stream through any mix of
/// [`advance`](Self::advance) and [`step`](Self::step) agrees with [`forward`](Self::forward), up to
/// rounding. Input is not searched for NaNs; one that is there stays in its own sequence.
#[derive(Clone)]
pub struct Model {
    config: Config,
    pub(crate) stack: Stack,
}

impl Model {
    /// The architecture.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The FLOPs of one token's matrix products and recurrence, without what chunking adds.
    pub fn flops_per_token(&self) -> usize {
        self.stack.flops_per_token()
    }

    /// A hash of the config and the weights. Models with the same one accept each other's states.
    pub fn fingerprint(&self) -> u128 {
        self.stack.fingerprint
    }

    /// Runs each sequence from its start.
    pub fn forward(&self, engine: &Engine, batch: Batch<'_>) -> Result<Vec<f32>> {
        let mut y = try_zeros(batch.x.len())?;
        self.forward_into(engine, batch, &mut y).map(|()| y)
    }

    /// [`forward`](Self::forward) into a buffer as long as the input.
    pub fn forward_into(&self, engine: &Engine, batch: Batch<'_>, y: &mut [f32]) -> Result<()> {
        self.check_batch(batch, y)?;
        engine.run(self.work(batch), |exec| schedule::run::<_, State>(self, exec, batch, None, y));
        Ok(())
    }

    /// The state of a stream that has not begun. A bidirectional model has none.
    pub fn new_state(&self) -> Result<State> {
        self.stack.new_state()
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
        self.stack.check_states(batch.sequences, states)?;
        engine.run(self.work(batch), |exec| schedule::run(self, exec, batch, Some(states), y));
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
        self.stack.check_states(batch.sequences, states)?;
        schedule::run(self, engine.here(), batch, Some(states), y);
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
        Stack::work(batch.tokens(), self.flops_per_token())
    }

    /// For `compat`, whose one layer serves two modes. The fingerprint stays as it is.
    pub(crate) fn set_mode(&mut self, mode: Mode) {
        self.config.attention.mode = mode;
        let operator = Operator::Linear(self.config.attention);
        self.stack.layers.iter_mut().for_each(|layer| layer.attention.operator = operator);
    }

    fn check_batch(&self, batch: Batch<'_>, y: &[f32]) -> Result<()> {
        batch.check(self.config.d_model)?;
        check_len("the output", y.len(), &[batch.x.len()])
    }
}

impl Task for Model {
    type Value = f32;

    fn stack(&self) -> &Stack {
        &self.stack
    }

    fn widths(&self) -> Widths {
        Widths { input: self.config.d_model, output: self.config.d_model, per_sequence: false }
    }

    fn run_block<S>(&self, exec: Exec, x: &[f32], y: &mut [f32], pass: Pass<'_>, states: Option<&mut [S]>)
    where
        S: BorrowMut<State> + Send,
    {
        self.stack.run_block(exec, (Some(x), y), pass, states);
    }

    fn run_long(&self, blocks: &Blocks<'_>, x: &[f32], y: &mut [f32], state: &mut State) {
        let (stack, width) = (&self.stack, self.config.d_model);
        if !stack.is_bidirectional() {
            return blocks.stream(self, x, y, state);
        }
        // Each layer must see every key before any query, so the output holds the stream between layers.
        for index in 0..stack.layers.len() {
            for (queries, keys) in [(0, 1), (1, 0)] {
                for (exec, rows) in blocks.iter() {
                    let at = rows.start * width..rows.end * width;
                    let x = (index == 0).then(|| &x[at.clone()]);
                    let pass = Pass::one(queries * rows.len(), keys * rows.len());
                    stack.run_layer(exec, index, (x, &mut y[at.clone()]), pass, Some(slice::from_mut(state)));
                    if queries > 0 && index + 1 == stack.layers.len() {
                        stack.run_final_norm(exec, &mut y[at]);
                    }
                }
            }
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("config", &self.config).finish_non_exhaustive()
    }
}

//! Models that take vectors and give vectors.

use std::{borrow::BorrowMut, fmt, slice};

use super::{
    Batch, Stack, State,
    schedule::{self, Blocks, Task, Widths},
};
use crate::{
    Config, Engine, Mode, Precision, Result, Tensors,
    error::{check_finite, check_len, try_zeros},
    exec::Exec,
    nn::{self, Mixer, Role, Sequences, Stream},
    ops::Offsets,
    weights::LoadOptions,
};

/// A multi-head attention layer, or a stack of residual blocks around such layers.
///
/// It never changes, so many threads can share one. Feeding a stream through any mix of
/// [`advance`](Self::advance) and [`step`](Self::step) agrees with [`forward`](Self::forward), up to
/// rounding. A NaN or an infinity would spoil a stream for good, so those two refuse it. `forward` does
/// not look for one, and one that is there stays in its own sequence.
#[derive(Clone)]
pub struct Model {
    config: Config,
    pub(crate) stack: Stack,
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
        Ok(Self { config: config.clone(), stack: Stack::new(config.build(tensors, options, seed)?) })
    }

    /// The arithmetic that it runs in.
    pub fn precision(&self) -> Precision {
        self.stack.weights.precision
    }

    /// The architecture.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The FLOPs of one token's matrix products and recurrence, without what chunking adds.
    pub fn flops_per_token(&self) -> usize {
        self.stack.flops_per_token
    }

    /// A hash of the config and the weights. Models with the same one accept each other's states.
    pub fn fingerprint(&self) -> u128 {
        self.stack.weights.fingerprint
    }

    /// Runs each sequence from its start.
    pub fn forward(&self, engine: &Engine, batch: Batch<'_>) -> Result<Vec<f32>> {
        let mut y = try_zeros(batch.x.len())?;
        self.forward_into(engine, batch, &mut y).map(|()| y)
    }

    /// [`forward`](Self::forward) into a buffer as long as the input.
    pub fn forward_into(&self, engine: &Engine, batch: Batch<'_>, y: &mut [f32]) -> Result<()> {
        self.check_batch(batch, y)?;
        engine.tuned_for(self.stack.tuning_key).run(self.work(batch), |exec| schedule::run(self, exec, batch, None, y))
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
        self.check_finite(batch)?;
        self.run_streams(engine, batch, &mut self.stack.streams(batch.sequences, states)?, y)
    }

    /// Continues checked streams, whatever the input holds.
    pub(crate) fn run_streams(
        &self,
        engine: &Engine,
        batch: Batch<'_>,
        streams: &mut [&mut Stream],
        y: &mut [f32],
    ) -> Result<()> {
        engine
            .tuned_for(self.stack.tuning_key)
            .run(self.work(batch), |exec| schedule::run(self, exec, batch, Some(streams), y))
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
        self.check_finite(batch)?;
        let (engine, mut streams) = (engine.tuned_for(self.stack.tuning_key), self.stack.streams(1, states)?);
        engine.run_here(self.work(batch), |exec| schedule::run(self, exec, batch, Some(&mut streams), y))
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
        nn::work(batch.tokens(), self.flops_per_token())
    }

    /// For `compat`, whose one layer serves two modes. The fingerprint stays as it is.
    pub(crate) fn set_mode(&mut self, mode: Mode) {
        self.config.attention.mode = mode;
        for block in &mut self.stack.blocks {
            if let Mixer::Linear(mixer) = &mut block.mixer {
                mixer.operator.mode = mode;
            }
        }
    }

    fn check_finite(&self, batch: Batch<'_>) -> Result<()> {
        let width = self.config.d_model;
        (0..batch.sequences).try_for_each(|stream| {
            let rows = batch.real_rows(stream);
            let check = |what: &str| {
                check_finite(what, &batch.x[rows.start * width..rows.end * width], 0, &[rows.len(), width])
            };
            // The name is made only when it is needed, since a step must not allocate.
            check("").or_else(|_| check(&format!("the input of stream {stream}")))
        })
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

    fn run_block(&self, exec: Exec, x: &[f32], y: &mut [f32], sequences: &mut Sequences) {
        self.stack.forward(exec, Some(x), y, sequences);
    }

    fn run_long(&self, blocks: &Blocks<'_>, x: &[f32], y: &mut [f32], mut stream: &mut Stream) {
        let (stack, width) = (&self.stack, self.config.d_model);
        if !stack.is_bidirectional() {
            return blocks.stream(self, x, y, stream);
        }
        // Each layer must see every key before any query, so the output holds the stream between layers.
        for (layer, block) in stack.blocks.iter().enumerate() {
            for role in [Role::Keys, Role::Queries] {
                for (exec, rows) in blocks.iter() {
                    let (at, streams) = (rows.start * width..rows.end * width, Some(slice::from_mut(&mut stream)));
                    let mut sequences =
                        Sequences { layer, role, ..Sequences::new(1, Offsets::Even(rows.len()), streams) };
                    block.forward(exec, (layer == 0).then(|| &x[at.clone()]), &mut y[at.clone()], &mut sequences);
                    if role == Role::Queries && layer + 1 == stack.blocks.len() {
                        stack.final_norm.iter().for_each(|norm| norm.apply_in_place(exec, &mut y[at.clone()]));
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

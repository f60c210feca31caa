//! The `flash_linear_attn` module of kizzasi-model 0.2.1, on linattn's kernels. To switch, change
//! the imports:
//!
//! ```
//! // use kizzasi_model::flash_linear_attn::{FlashLinearAttention, FlashLinearAttnConfig};
//! use linattn::compat::{FlashLinearAttention, FlashLinearAttnConfig};
//!
//! let mut layer = FlashLinearAttention::new(FlashLinearAttnConfig::new(8, 2)?)?;
//! assert_eq!(layer.forward(&[0.1; 3 * 8], 3)?.len(), 3 * 8);
//! # Ok::<(), linattn::compat::ModelError>(())
//! ```
//!
//! # What "causal" means here
//!
//! | call | linattn's mode | a token sees |
//! |---|---|---|
//! | `forward` with `causal: true`, `step`, `chunked_forward` | [`Mode::Strict`] | earlier tokens only |
//! | `forward` with `causal: false` | [`Mode::Causal`] | earlier tokens and itself |
//!
//! Nothing here is bidirectional.
//!
//! # Differences
//!
//! Results agree up to rounding, but a normaliser of exactly 0 gives 0, not NaN, and ReLU keeps a
//! NaN. Error messages are worded differently. These are errors:
//!
//! - a `d_model` or `n_heads` of 0, a `d_head` that is not their quotient, or a negative `eps`;
//! - [`chunked_forward`] with a `chunk_size` of 0;
//! - weights that are missing, misshapen or not finite, in which case none are replaced;
//! - a state that was resized through [`FlashLinearAttention::states_mut`].
//!
//! The states are plain `f32`, so they lose accuracy over millions of tokens; a
//! [`State`] does not.

mod error;

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU64, Ordering},
};

pub use error::{ModelError, ModelResult};
use linattn_kernels::{Kernels, MatMut};

use crate::{Batch, Config, Engine, LinearAttention, Mode, Model, State, Tensors, error::try_zeros};

/// The function φ that is applied to queries and keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FeatureMap {
    /// `x + 1` from zero up, `exp(x)` below.
    #[default]
    EluPlus1,
    /// `max(x, 0)`.
    Relu,
    /// `x`.
    Identity,
}

impl FeatureMap {
    /// φ of each value.
    pub fn apply(&self, x: &[f32]) -> Vec<f32> {
        let mut mapped = x.to_vec();
        Kernels::best().activate(self.native().activation(), MatMut::new(&mut mapped, x.len().max(1)));
        mapped
    }

    fn native(self) -> crate::FeatureMap {
        match self {
            Self::EluPlus1 => crate::FeatureMap::Elu,
            Self::Relu => crate::FeatureMap::Relu,
            Self::Identity => crate::FeatureMap::Identity,
        }
    }
}

/// The settings of a [`FlashLinearAttention`].
#[derive(Clone, Debug)]
pub struct FlashLinearAttnConfig {
    /// The width of a token.
    pub d_model: usize,
    /// The number of heads.
    pub n_heads: usize,
    /// `d_model / n_heads`.
    pub d_head: usize,
    /// Has no effect on results, so linattn's own chunk size is used.
    pub chunk_size: usize,
    /// φ.
    pub feature_map: FeatureMap,
    /// Added to the normaliser.
    pub eps: f32,
    /// Whether `forward` hides each token's own key from it.
    pub causal: bool,
}

impl FlashLinearAttnConfig {
    /// Causal, with ELU + 1, an eps of 1e-6 and a chunk size of 64.
    pub fn new(d_model: usize, n_heads: usize) -> ModelResult<Self> {
        let native = Config::new(d_model, n_heads);
        native.check()?;
        let (d_head, feature_map) = (native.head_dim(), FeatureMap::default());
        Ok(Self { d_model, n_heads, d_head, chunk_size: 64, feature_map, eps: 1e-6, causal: true })
    }

    fn native(&self) -> ModelResult<Config> {
        let Self { d_model, n_heads, d_head, .. } = *self;
        if n_heads.checked_mul(d_head) != Some(d_model) {
            let message = format!("n_heads {n_heads} times d_head {d_head} is not d_model {d_model}");
            return Err(ModelError::invalid_config(message));
        }
        let attention = LinearAttention::new().with_feature_map(self.feature_map.native()).with_eps(self.eps);
        Ok(Config::new(d_model, n_heads).with_attention(attention))
    }
}

/// The running sums of one head.
#[derive(Clone, Debug)]
pub struct LinearAttnState {
    /// `S = Σ φ(k) ⊗ v`, as `[d_head, d_head]`.
    pub s: Vec<f32>,
    /// `z = Σ φ(k)`.
    pub z: Vec<f32>,
    /// The head size.
    pub d_head: usize,
}

impl LinearAttnState {
    /// All zeros.
    pub fn new(d_head: usize) -> Self {
        Self { s: vec![0.0; d_head * d_head], z: vec![0.0; d_head], d_head }
    }

    /// Sets the sums to zero.
    pub fn reset(&mut self) {
        self.s.iter_mut().chain(&mut self.z).for_each(|sum| *sum = 0.0);
    }

    /// Adds a key, already through φ, and its value.
    ///
    /// # Panics
    ///
    /// Unless both have `d_head` values: the signature has no room for an error.
    pub fn update(&mut self, phi_k: &[f32], v: &[f32]) {
        assert_eq!([phi_k.len(), v.len()], [self.d_head; 2], "the key and the value must have d_head values");
        for ((row, z), key) in self.s.chunks_mut(self.d_head.max(1)).zip(&mut self.z).zip(phi_k) {
            row.iter_mut().zip(v).for_each(|(sum, value)| *sum += key * value);
            *z += key;
        }
    }

    /// `phi_q·S / (phi_q·z + eps)`.
    ///
    /// # Panics
    ///
    /// Unless `phi_q` has `d_head` values.
    pub fn query(&self, phi_q: &[f32], eps: f32) -> Vec<f32> {
        assert_eq!(phi_q.len(), self.d_head, "the query must have d_head values");
        let dot = |sums: &[f32], step| phi_q.iter().zip(sums.iter().step_by(step)).map(|(q, sum)| q * sum).sum::<f32>();
        let divisor = dot(&self.z, 1) + eps;
        (0..self.d_head)
            .map(|col| if divisor == 0.0 { 0.0 } else { dot(&self.s[col..], self.d_head) / divisor })
            .collect()
    }
}

/// A multi-head layer that holds the state of one stream.
#[derive(Debug)]
pub struct FlashLinearAttention {
    config: FlashLinearAttnConfig,
    engine: Engine,
    model: Model,
    /// The truth between calls, since callers may edit it.
    states: Vec<LinearAttnState>,
    /// The same in the engine's layout, during a call.
    working: State,
}

impl FlashLinearAttention {
    /// A layer with Xavier-uniform weights, which differ from one layer to the next.
    pub fn new(config: FlashLinearAttnConfig) -> ModelResult<Self> {
        static NEXT_SEED: AtomicU64 = AtomicU64::new(0);
        let model = Model::seeded(&config.native()?, NEXT_SEED.fetch_add(1, Ordering::Relaxed))?;
        let states = vec![LinearAttnState::new(config.d_head); config.n_heads];
        Ok(Self { config, engine: Engine::new()?, working: model.new_state()?, model, states })
    }

    /// Runs `[seq_len, d_model]` from empty states, and leaves them at its end.
    pub fn forward(&mut self, input: &[f32], seq_len: usize) -> ModelResult<Vec<f32>> {
        self.working.reset();
        self.run(if self.config.causal { Mode::Strict } else { Mode::Causal }, input, seq_len)
    }

    /// Continues the stream by one token, which does not see itself.
    pub fn step(&mut self, x: &[f32]) -> ModelResult<Vec<f32>> {
        let d_head = self.config.d_head;
        let mut plain = Vec::with_capacity(self.states.len() * d_head * (d_head + 1));
        for head in &self.states {
            if (head.d_head, head.s.len(), head.z.len()) != (d_head, d_head * d_head, d_head) {
                return Err(ModelError::invalid_config(format!("a state no longer has the head size {d_head}")));
            }
            head.s.chunks(d_head).zip(&head.z).for_each(|(row, z)| plain.extend(row.iter().chain([z])));
        }
        self.working.stream.layers[0].linear().import(&plain, 0);
        self.run(Mode::Strict, x, 1)
    }

    /// Runs from the working state and, on success, publishes it.
    fn run(&mut self, mode: Mode, input: &[f32], tokens: usize) -> ModelResult<Vec<f32>> {
        self.model.set_mode(mode);
        // Unlike `advance`, this lets a NaN through, as the crate that is mirrored does.
        let (batch, mut output) = (Batch::new(input, 1, tokens), try_zeros(input.len())?);
        batch.spans.check(batch.x.len(), self.config.d_model)?;
        self.model.network.advance(&self.engine, batch.into(), Some(&mut [&mut self.working]), &mut output)?;
        let (d_head, mut plain) = (self.config.d_head, Vec::new());
        self.working.stream.layers[0].export(&mut plain);
        for (head, plain) in self.states.iter_mut().zip(plain.chunks(d_head * (d_head + 1))) {
            head.d_head = d_head;
            head.s.clear();
            head.z.clear();
            for row in plain.chunks(d_head + 1) {
                head.s.extend(&row[..d_head]);
                head.z.push(row[d_head]);
            }
        }
        Ok(output)
    }

    /// Sets every head's state to zero.
    pub fn reset_states(&mut self) {
        self.states.iter_mut().for_each(LinearAttnState::reset);
    }

    /// Replaces the weights with `{prefix}w_q`, `w_k`, `w_v` and `w_o`, each a flat
    /// `[inputs, outputs]` matrix. Other keys are ignored.
    pub fn load_weights(&mut self, weights: &HashMap<String, Vec<f32>>, prefix: &str) -> ModelResult<()> {
        let mut tensors = Tensors::new();
        for name in ["w_q", "w_k", "w_v", "w_o"] {
            let key = format!("{prefix}{name}");
            let values = weights.get(&key).ok_or_else(|| ModelError::invalid_config(format!("missing key '{key}'")))?;
            let inserted = tensors.insert(name, &[self.config.d_model; 2], values.clone());
            inserted.map_err(|error| ModelError::invalid_config(format!("key '{key}': {error}")))?;
        }
        let model = Model::from_tensors(&self.config.native()?, &tensors, "")?;
        (self.working, self.model) = (model.new_state()?, model);
        Ok(())
    }

    /// The settings.
    pub fn config(&self) -> &FlashLinearAttnConfig {
        &self.config
    }

    /// The state of each head.
    pub fn states(&self) -> &[LinearAttnState] {
        &self.states
    }

    /// The state of each head, to edit.
    pub fn states_mut(&mut self) -> &mut [LinearAttnState] {
        &mut self.states
    }
}

/// [`FlashLinearAttention::forward`], as if `causal` were true.
pub fn chunked_forward(attn: &mut FlashLinearAttention, input: &[f32], seq_len: usize) -> ModelResult<Vec<f32>> {
    if attn.config.chunk_size == 0 {
        return Err(ModelError::invalid_config("chunk_size must be at least 1"));
    }
    attn.working.reset();
    attn.run(Mode::Strict, input, seq_len)
}

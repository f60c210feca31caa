//! The linear attention operator on q, k and v.

mod head;
mod inputs;
mod schedule;
mod state;

use std::borrow::BorrowMut;

pub(crate) use inputs::{HeadLayout, Offsets, Operands};
pub use inputs::{Heads, Qkv};
use linattn_kernels::Activation;
use serde::Deserialize;
pub use state::AttentionState;

use crate::{
    Engine, Error, Result,
    error::{check_eps, check_len, try_zeros},
};

/// Which keys a token sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// Those up to and including its own.
    #[default]
    Causal,
    /// Those before its own, so the first output is 0.
    Strict,
    /// All of them. Queries and keys may differ in number (cross-attention).
    Bidirectional,
}

/// The function φ that is applied to queries and keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FeatureMap {
    /// ELU + 1: `x + 1` above zero, `exp(x)` otherwise.
    #[default]
    Elu,
    /// `max(x, 0)`.
    Relu,
    /// `x`.
    Identity,
}

impl FeatureMap {
    pub(crate) fn activation(self) -> Activation {
        match self {
            Self::Elu => Activation::EluPlusOne,
            Self::Relu => Activation::Relu,
            Self::Identity => Activation::Identity,
        }
    }
}

/// The operator `out = φ(q)·S / (φ(q)·z + eps)`, where `S = Σ φ(k) ⊗ v` and `z = Σ φ(k)` over the
/// keys that a token sees. There is no scale, and a divisor of 0 gives 0.
///
/// ```
/// use linattn::{Engine, Heads, LinearAttention, Qkv};
///
/// // Equal keys give the running mean of the values.
/// let shape = [1, 3, 1, 1]; // batch, tokens, heads, width
/// let (ones, values) = (Heads::new(&[1.0; 3], shape)?, Heads::new(&[2.0, 4.0, 9.0], shape)?);
/// let out = LinearAttention::new().with_eps(0.0).forward(&Engine::new()?, &Qkv::new(ones, ones, values)?)?;
/// assert_eq!(out, [2.0, 3.0, 5.0]);
/// # Ok::<(), linattn::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct LinearAttention {
    pub(crate) mode: Mode,
    pub(crate) feature_map: FeatureMap,
    pub(crate) normalize: bool,
    pub(crate) eps: f32,
}

impl Default for LinearAttention {
    fn default() -> Self {
        Self { mode: Mode::default(), feature_map: FeatureMap::default(), normalize: true, eps: 1e-6 }
    }
}

impl LinearAttention {
    /// Causal, with ELU + 1, normalised, and with an eps of 1e-6.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets which keys a token sees.
    pub fn with_mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Sets φ.
    pub fn with_feature_map(self, feature_map: FeatureMap) -> Self {
        Self { feature_map, ..self }
    }

    /// Sets whether to divide by the normaliser.
    pub fn with_normalize(self, normalize: bool) -> Self {
        Self { normalize, ..self }
    }

    /// Sets what is added to the normaliser: finite, and not negative.
    pub fn with_eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// Which keys a token sees.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Attends from empty states. The result has the shape [`Qkv::output_shape`].
    pub fn forward(&self, engine: &Engine, qkv: &Qkv<'_>) -> Result<Vec<f32>> {
        let mut out = try_zeros(qkv.output_shape().iter().product())?;
        self.forward_into(engine, qkv, &mut out).map(|()| out)
    }

    /// [`forward`](Self::forward) into the caller's buffer.
    pub fn forward_into(&self, engine: &Engine, qkv: &Qkv<'_>, out: &mut [f32]) -> Result<()> {
        self.check_and_run::<AttentionState>(engine, qkv, None, out)
    }

    /// Attends to the keys in `states`, one per sequence, as well as those in `qkv`, and adds the
    /// new keys to `states`.
    pub fn advance<S>(&self, engine: &Engine, qkv: &Qkv<'_>, states: &mut [S]) -> Result<Vec<f32>>
    where
        S: BorrowMut<AttentionState> + Send,
    {
        let mut out = try_zeros(qkv.output_shape().iter().product())?;
        self.advance_into(engine, qkv, states, &mut out).map(|()| out)
    }

    /// [`advance`](Self::advance) into the caller's buffer.
    pub fn advance_into<S>(&self, engine: &Engine, qkv: &Qkv<'_>, states: &mut [S], out: &mut [f32]) -> Result<()>
    where
        S: BorrowMut<AttentionState> + Send,
    {
        check_len("the states", states.len(), &[qkv.sequences()])?;
        let expected = qkv.operands().layout.state_dims();
        if let Some(found) = states.iter().map(|state| state.borrow().shape()).find(|&found| found != expected) {
            return Err(Error::shape("the state", &expected, &found));
        }
        self.check_and_run(engine, qkv, Some(states), out)
    }

    fn check_and_run<S>(&self, engine: &Engine, qkv: &Qkv<'_>, states: Option<&mut [S]>, out: &mut [f32]) -> Result<()>
    where
        S: BorrowMut<AttentionState> + Send,
    {
        check_eps("eps", self.eps)?;
        check_len("the output", out.len(), &qkv.output_shape())?;
        let operands = qkv.operands();
        if self.mode != Mode::Bidirectional && operands.q.rows() != operands.k.rows() {
            return Err(Error::invalid("queries and keys may differ in number only in bidirectional mode"));
        }
        engine.run(operands.flops(0..operands.sequences), |exec| self.run(exec, operands, states, &S::borrow_mut, out));
        Ok(())
    }
}

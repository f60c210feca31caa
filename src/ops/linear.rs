//! Plain linear attention.

use std::borrow::BorrowMut;

use linattn_kernels::{Activation, HeadsMut, Keys, Rule};
use serde::Deserialize;

use super::{
    AttentionState, HeadLayout, Operands, Patch, Qkv,
    head::{Head, Sums},
    schedule::{Plan, Task, Turn},
    tensor::Window,
};
use crate::{
    Engine, Error, Result,
    error::{check_eps, check_len},
    exec::{Scratch, TuningKey},
};

/// Without scores to compute, a larger chunk costs nothing.
const BIDIRECTIONAL_CHUNK: usize = 64;

/// Tokens that each of several heads takes at a time.
const WINDOW_TOKENS: usize = 64;

/// Tokens that a lone head takes at a time, between which a call can be interrupted.
const LONE_WINDOW_TOKENS: usize = 1 << 16;

/// Tokens that a lone head takes at a time if they have to be widened or gathered first.
const GATHERED_WINDOW_TOKENS: usize = 2048;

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
        let mut out = qkv.zeroed_output()?;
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
        let mut out = qkv.zeroed_output()?;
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

    fn check_and_run<S>(
        &self,
        engine: &Engine,
        qkv: &Qkv<'_>,
        mut states: Option<&mut [S]>,
        out: &mut [f32],
    ) -> Result<()>
    where
        S: BorrowMut<AttentionState> + Send,
    {
        check_eps("eps", self.eps)?;
        check_len("the output", out.len(), &qkv.output_shape())?;
        let operands = qkv.operands();
        if self.mode != Mode::Bidirectional {
            qkv.check_self_attention()?;
        }
        if states.is_none() {
            operands.check_room_for_states(engine)?;
        }
        let (flops, HeadLayout { value_heads, shape, .. }) = (operands.flops(0..operands.sequences), operands.layout);
        let kept = states.as_deref().unwrap_or_default();
        let backup = engine.may_interrupt(flops, kept.len() * value_heads * shape.head_len());
        let backup = backup.then(|| kept.iter().map(|state| state.borrow().try_clone()).collect::<Result<Vec<_>>>());
        let (backup, engine) = (backup.transpose()?, engine.tuned_for(TuningKey::of_operator(false, shape)));
        let outcome = engine.try_run(flops, backup.is_some(), |exec| {
            self.run(Plan::new(exec, operands), states.as_deref_mut(), &S::borrow_mut, out);
        });
        if outcome.is_err() {
            let pairs = states.into_iter().flatten().zip(backup.into_iter().flatten());
            pairs.for_each(|(state, before)| *state.borrow_mut() = before);
        }
        outcome
    }

    /// A sequence that is cut at multiples of this gives the same bits as a whole one.
    pub(crate) fn chunk(&self, chunk_size: usize) -> usize {
        if self.mode == Mode::Bidirectional { BIDIRECTIONAL_CHUNK } else { chunk_size }
    }

    /// Runs on checked inputs. `pick` finds the attention state in each of `states`.
    pub(crate) fn run<S: Send>(
        &self,
        plan: Plan<'_>,
        states: Option<&mut [S]>,
        pick: &(impl Fn(&mut S) -> &mut AttentionState + Sync),
        out: &mut [f32],
    ) {
        let (operands, shape) = (plan.operands, plan.operands.layout.shape);
        plan.for_each_sequence(states, Patch::new(out, operands.layout.output_width()), &|sequence, state, out| {
            let mut state = state.map(|state| pick(&mut state[0]));
            plan.for_each_task(sequence, state.as_deref_mut().map(Sums::of), out, &|task, sums, mut out| match sums {
                Some(sums) => self.run_task(&task, sums, out.heads(shape.value_dim)),
                None => {
                    let mut scratch = Scratch::new(2 * task.heads.len() * shape.head_len());
                    self.run_task(&task, Sums::zeros(&mut scratch, shape, task.keys.len()), out.heads(shape.value_dim));
                }
            });
            if let Some(state) = state {
                state.tokens += operands.key_offsets.rows(sequence..sequence + 1).len() as u64;
            }
        });
    }

    fn run_task(&self, task: &Task<'_>, mut sums: Sums<'_>, mut out: HeadsMut<'_>) {
        let Operands { q, k, v, key_mask, layout, .. } = *task.operands;
        let rule = Rule {
            feature_map: self.feature_map.activation(),
            eps: self.normalize.then_some(self.eps),
            strict: self.mode == Mode::Strict,
            chunk: self.chunk(task.exec.chunk_size),
        };
        let in_place = q.in_place(layout.queries_per_state()).and(k.in_place(1)).and(v.in_place(1)).is_some();
        let window = match task.heads.len() {
            1 if in_place => LONE_WINDOW_TOKENS.next_multiple_of(rule.chunk),
            1 => GATHERED_WINDOW_TOKENS.next_multiple_of(rule.chunk),
            _ => WINDOW_TOKENS.next_multiple_of(rule.chunk),
        };

        let head = Head { exec: task.exec, rule, shape: layout.shape };
        if self.mode == Mode::Bidirectional {
            for turn in task.turns(&task.keys, window) {
                head.update(keys(&task.k_and_v(&turn), key_mask, &turn), sums.head(turn.index, turn.tokens.start));
            }
        }
        for turn in task.turns(&task.queries, window) {
            let (q, sums, out) = (task.q(&turn), sums.head(turn.index, turn.tokens.start), task.out(&turn, &mut out));
            match self.mode {
                Mode::Bidirectional => head.query(q.view(), &sums, out),
                _ => head.scan(q.view(), keys(&task.k_and_v(&turn), key_mask, &turn), sums, out),
            }
        }
    }
}

fn keys<'a>([k, v]: &'a [Window<'_>; 2], mask: Option<&'a [bool]>, turn: &Turn) -> Keys<'a> {
    Keys { k: k.view(), v: v.view(), mask: mask.map(|mask| &mask[turn.rows.clone()]) }
}

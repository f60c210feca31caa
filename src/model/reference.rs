//! The whole model in plain `f64`, token by token, with none of the kernels or their scheduling.

use linattn_kernels::{
    Activation,
    reference::{self, Head, widen},
};
use rayon::prelude::*;

use super::{Batch, LanguageModel, Model, Stack, State};
use crate::{
    GatedAttention, Linear, LinearAttention, Mode, Norm, Placement, Result,
    attention::HeadLayout,
    nn::{AttentionLayer, Branch, LayerState, Mix, Mlp, Operator, Step},
};

type Rows = Vec<Vec<f64>>;

/// The reference's own state of a stream.
pub(crate) struct ReferenceState(Vec<ReferenceLayer>);

struct ReferenceLayer {
    /// For each value head: `[K, V]`, or `[K, V + 1]` with a normaliser.
    heads: Rows,
    /// For each branch: the last inputs of its convolution.
    histories: [Rows; 6],
}

impl ReferenceState {
    /// Starts from `state`, or from nothing.
    pub fn new(stack: &Stack, state: Option<&State>) -> Self {
        let state = state.cloned().unwrap_or_else(|| stack.zero_state());
        Self(stack.layers.iter().zip(&state.layers).map(|(layer, state)| start(&layer.attention, state)).collect())
    }
}

fn start(layer: &AttentionLayer, state: &LayerState) -> ReferenceLayer {
    let mut plain = Vec::new();
    state.export(&mut plain);
    let mut memory = widen(&plain[..plain.len() - state.history.len()]);
    if let Operator::Linear(_) = layer.operator {
        let residues = memory.split_off(memory.len() / 2);
        memory.iter_mut().zip(residues).for_each(|(sum, residue)| *sum += residue);
    }
    let mut history = &state.history[..];
    let histories = layer.branches().map(|branch| {
        let Some(convolution) = branch.and_then(Branch::convolution) else { return Vec::new() };
        let own;
        (own, history) = history.split_at(convolution.history_len());
        own.chunks(convolution.channels()).map(widen).collect()
    });
    let heads = memory.chunks(memory.len() / layer.layout.value_heads).map(<[f64]>::to_vec).collect();
    ReferenceLayer { heads, histories }
}

impl Model {
    /// What [`forward`](Self::forward) should give, from plain `f64` loops that share no arithmetic
    /// with it. It is far slower.
    pub fn forward_reference(&self, batch: Batch<'_>) -> Result<Vec<f64>> {
        let width = self.config.d_model;
        batch.check(width)?;
        Ok(each_sequence(&self.stack, batch, [width; 2], |x, state| self.advance_reference(x, state)))
    }

    /// Continues one sequence.
    pub(crate) fn advance_reference(&self, x: &[f32], state: &mut ReferenceState) -> Vec<f64> {
        stack(&self.stack, x.chunks(self.config.d_model).map(widen).collect(), state).concat()
    }
}

impl LanguageModel {
    /// The logits that [`forward`](Self::forward) should give, from plain `f64` loops that share no
    /// arithmetic with it. It is far slower.
    pub fn forward_reference(&self, batch: Batch<'_, u32>) -> Result<Vec<f64>> {
        self.check_batch(batch)?;
        Ok(each_sequence(&self.stack, batch, [1, self.vocab_size()], |ids, state| self.advance_reference(ids, state)))
    }

    /// Continues one sequence of checked ids.
    pub(crate) fn advance_reference(&self, ids: &[u32], state: &mut ReferenceState) -> Vec<f64> {
        let (table, width) = (self.embeddings.weights.unpack(), self.d_model());
        let x = ids.iter().map(|&id| widen(&table[id as usize * width..][..width])).collect();
        linear(&self.head, &stack(&self.stack, x, state)).concat()
    }
}

fn each_sequence<T>(
    stack: &Stack,
    batch: Batch<'_, T>,
    [input, output]: [usize; 2],
    advance: impl Fn(&[T], &mut ReferenceState) -> Vec<f64>,
) -> Vec<f64> {
    let mut y = vec![0.0; batch.rows() * output];
    for rows in (0..batch.sequences).map(|sequence| batch.real_rows(sequence)) {
        let own = advance(&batch.x[rows.start * input..rows.end * input], &mut ReferenceState::new(stack, None));
        y[rows.start * output..rows.end * output].copy_from_slice(&own);
    }
    y
}

fn stack(stack: &Stack, mut x: Rows, state: &mut ReferenceState) -> Rows {
    for (layer, state) in stack.layers.iter().zip(&mut state.0) {
        let mut attend = |x: &Rows| attention(&layer.attention, x, state);
        let Some(block) = &layer.residual else { return attend(&x) };
        x = residual(block.placement, &block.attention_norm, &x, attend);
        if let Some((weights, norm)) = &block.mlp {
            x = residual(block.placement, norm, &x, |x| mlp(weights, x));
        }
    }
    stack.final_norm.iter().fold(x, |x, last| norm(last, &x))
}

/// `f(column, value)` of every value.
fn map(x: &Rows, f: impl Fn(usize, f64) -> f64) -> Rows {
    x.iter().map(|row| row.iter().enumerate().map(|(column, &value)| f(column, value)).collect()).collect()
}

fn activate(activation: Activation) -> fn(f64) -> f64 {
    match activation {
        Activation::Identity => |x| x,
        Activation::Relu => reference::relu,
        Activation::EluPlusOne => reference::elu_plus_one,
        Activation::Gelu => reference::gelu,
        Activation::Silu => reference::silu,
    }
}

fn combine(a: &Rows, b: &Rows, f: impl Fn(f64, f64) -> f64) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| f(a, b)).collect()).collect()
}

fn residual(placement: Placement, weights: &Norm, x: &Rows, mut f: impl FnMut(&Rows) -> Rows) -> Rows {
    match placement {
        Placement::Pre => combine(x, &f(&norm(weights, x)), |x, y| x + y),
        Placement::Post => norm(weights, &combine(x, &f(x), |x, y| x + y)),
    }
}

fn linear(linear: &Linear, x: &Rows) -> Rows {
    let (weight, bias) = (widen(&linear.weights.unpack()), linear.bias.as_deref().map(widen));
    x.par_iter().map(|x| reference::project(x, &weight, bias.as_deref())).collect()
}

/// The norm of each row, or of each head if it is narrower.
fn norm(norm: &Norm, x: &Rows) -> Rows {
    let (gain, bias, eps) = (widen(&norm.gain), norm.bias.as_deref().map(widen), f64::from(norm.eps));
    let row = |x: &[f64]| match norm.center {
        true => reference::layer_norm(x, &gain, bias.as_deref(), eps),
        false => reference::rms_norm(x, &gain, eps),
    };
    x.iter().map(|x| x.chunks(gain.len()).flat_map(row).collect()).collect()
}

fn mlp(mlp: &Mlp, x: &Rows) -> Rows {
    let hidden = match mlp {
        Mlp::Plain { up, activation, .. } => map(&linear(up, x), |_, x| activate(*activation)(x)),
        Mlp::SwiGlu { gate, up, .. } => {
            combine(&linear(gate, x), &linear(up, x), |gate, up| reference::silu(gate) * up)
        }
    };
    linear(mlp.down(), &hidden)
}

fn branch(branch: &Branch, x: &Rows, history: &mut Rows) -> Rows {
    let projected = linear(&branch.linear, x);
    let mixed = match &branch.mix {
        None => projected,
        Some(Mix::Expansion(second)) => linear(second, &projected),
        Some(Mix::Convolution(convolution)) => {
            let (taps, bias) = (widen(&convolution.taps), widen(&convolution.bias));
            let convolve = |row| {
                history.push(row);
                let out = reference::convolve(history, &taps, &bias);
                history.remove(0);
                out
            };
            projected.into_iter().map(convolve).collect()
        }
    };
    branch.steps.iter().fold(mixed, |x, step| match step {
        Step::Activate(activation) => map(&x, |_, x| activate(*activation)(x)),
        Step::Gate { curve, factors, floor } => map(&x, |column, x| {
            (reference::curve(*curve, x) * f64::from(factors[column])).clamp(f64::from(*floor), f64::INFINITY)
        }),
        Step::Product([a, b]) => {
            let heads = x.iter().flat_map(|row| row.chunks(a.inputs())).map(<[f64]>::to_vec).collect();
            let products = combine(&linear(a, &heads), &linear(b, &heads), |a, b| a * b);
            products.chunks(branch.outputs() / a.inputs()).map(<[_]>::concat).collect()
        }
        Step::Divide(divisor, width) => {
            let row = |row: &Vec<f64>| row.chunks(*width).flat_map(|head| reference::divide(head, *divisor)).collect();
            x.iter().map(row).collect()
        }
    })
}

fn attention(layer: &AttentionLayer, x: &Rows, state: &mut ReferenceLayer) -> Rows {
    let (branches, histories) = (layer.branches(), &mut state.histories);
    let [q, k, v, decay, beta, gate]: [Rows; 6] = std::array::from_fn(|i| {
        branches[i].map_or_else(|| vec![Vec::new(); x.len()], |weights| branch(weights, x, &mut histories[i]))
    });
    let mut attended = vec![Vec::new(); x.len()];
    let HeadLayout { key_heads, value_heads, .. } = layer.layout;
    for (index, memory) in state.heads.iter_mut().enumerate() {
        let part = |x: &Rows, index: usize, parts: usize| -> Rows {
            x.iter().map(|row| row[index * row.len() / parts..(index + 1) * row.len() / parts].to_vec()).collect()
        };
        // A row of `q` has every query head that reads this state.
        let [q, k] = [&q, &k].map(|x| part(x, index / (value_heads / key_heads), key_heads));
        let [v, decay, beta] = [&v, &decay, &beta].map(|x| part(x, index, value_heads));
        let out = match layer.operator {
            Operator::Linear(operator) => linear_head(operator, layer.layout.shape.value_dim, [q, k, v], memory),
            Operator::Gated(operator) => gated_head(operator, [q, k, v, decay, beta], memory),
        };
        attended.iter_mut().zip(out).for_each(|(row, out)| row.extend(out));
    }
    let normed = layer.head_norm.iter().fold(attended, |x, weights| norm(weights, &x));
    linear(&layer.o, &layer.output_gate.iter().fold(normed, |x, _| combine(&x, &gate, |x, gate| x * gate)))
}

fn linear_head(operator: LinearAttention, value_dim: usize, [q, k, v]: [Rows; 3], sums: &mut Vec<f64>) -> Rows {
    let feature_map = activate(operator.feature_map.activation());
    let mut head = Head { sums: std::mem::take(sums), value_dim, feature_map };
    let (eps, mut seen, mut out) = (operator.normalize.then_some(f64::from(operator.eps)), 0, Vec::new());
    for (token, queries) in q.iter().enumerate() {
        let visible = match operator.mode {
            Mode::Causal => token + 1,
            Mode::Strict => token,
            Mode::Bidirectional => k.len(),
        };
        (seen..visible).for_each(|key| head.update(&k[key], &v[key]));
        seen = visible;
        out.push(queries.chunks(k[token].len()).flat_map(|q| head.query(q, eps)).collect());
    }
    (seen..k.len()).for_each(|key| head.update(&k[key], &v[key]));
    *sums = head.sums;
    out
}

/// With the default scale, which every layer has.
fn gated_head(operator: GatedAttention, [q, k, v, decay, beta]: [Rows; 5], state: &mut [f64]) -> Rows {
    let prepare = |x: &[f64]| if operator.qk_l2norm { reference::l2_norm(x) } else { x.to_vec() };
    let token = |t: usize| {
        reference::gated_update(state, &prepare(&k[t]), &v[t], &decay[t], beta[t].first().copied());
        let scale = (k[t].len() as f64).sqrt().recip();
        q[t].chunks(k[t].len()).flat_map(|q| reference::gated_query(state, &prepare(q), scale)).collect()
    };
    (0..q.len()).map(token).collect()
}

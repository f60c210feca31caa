//! Plain `f64` loops that say what each kernel should compute. They share no code with the kernels.

mod rounding;

use std::f64::consts::PI;

pub use rounding::round;

use crate::{Curve, Divisor};

/// Widens values for the reference.
pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| f64::from(value)).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// `weight · x + bias` for one row, with `weight` as `[outputs, x.len()]`.
pub fn project(x: &[f64], weight: &[f64], bias: Option<&[f64]>) -> Vec<f64> {
    weight.chunks(x.len()).enumerate().map(|(i, row)| dot(row, x) + bias.map_or(0.0, |bias| bias[i])).collect()
}

/// `x + 1` above zero, `exp(x)` otherwise.
pub fn elu_plus_one(x: f64) -> f64 {
    if x > 0.0 { x + 1.0 } else { x.exp() }
}

/// `max(x, 0)`, keeping a NaN.
pub fn relu(x: f64) -> f64 {
    if x < 0.0 { 0.0 } else { x }
}

/// `x / (1 + exp(−x))`.
pub fn silu(x: f64) -> f64 {
    x / (1.0 + (-x).exp())
}

/// `x·Φ(x)`, from the series `Φ(x) = ½ + density(x)·(x + x³/3 + x⁵/(3·5) + …)`.
pub fn gelu(x: f64) -> f64 {
    if x.abs() > 9.0 {
        return relu(x);
    }
    let (mut sum, mut term, mut odd) = (0.0f64, x, 1.0);
    while term.abs() > 1e-17 * sum.abs() {
        sum += term;
        odd += 2.0;
        term *= x * x / odd;
    }
    x * (0.5 + sum * (-0.5 * x * x).exp() / (2.0 * PI).sqrt())
}

/// `1 / (1 + exp(−x))`.
pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `ln(1 + exp(x))`.
pub fn softplus(x: f64) -> f64 {
    if x > 40.0 { x } else { x.exp().ln_1p() }
}

/// The value of a [`Curve`].
pub fn curve(curve: Curve, x: f64) -> f64 {
    match curve {
        Curve::Sigmoid => sigmoid(x),
        Curve::LogSigmoid => -softplus(-x),
        Curve::Softplus => softplus(x),
        Curve::SquaredRelu => relu(x).powi(2),
        Curve::Tanh => x.tanh(),
        Curve::TanhGelu => x / 2.0 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh()),
    }
}

/// `ln Σ exp(x)`.
pub fn log_sum_exp(x: &[f64]) -> f64 {
    let largest = x.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    largest + x.iter().map(|x| (x - largest).exp()).sum::<f64>().ln()
}

/// One row over its [`Divisor`].
pub fn divide(x: &[f64], divisor: Divisor) -> Vec<f64> {
    let divisor = match divisor {
        Divisor::Sum(eps) => x.iter().sum::<f64>() + f64::from(eps),
        Divisor::AbsoluteSum(eps) => x.iter().map(|x| x.abs()).sum::<f64>().max(eps.into()),
        Divisor::Length(eps) => (x.iter().map(|x| x * x).sum::<f64>() + f64::from(eps)).sqrt().max(1e-12),
    };
    x.iter().map(|x| x / divisor).collect()
}

/// The causal convolution at the last of `rows`, which zeros precede. `taps` is `[taps, channels]`.
pub fn convolve(rows: &[Vec<f64>], taps: &[f64], bias: &[f64]) -> Vec<f64> {
    let mut out = bias.to_vec();
    for (row, tap) in rows.iter().rev().zip(taps.chunks(bias.len()).rev()) {
        (0..out.len()).for_each(|channel| out[channel] += tap[channel] * row[channel]);
    }
    out
}

/// RMSNorm of one row.
pub fn rms_norm(x: &[f64], gain: &[f64], eps: f64) -> Vec<f64> {
    let root = (dot(x, x) / x.len() as f64 + eps).sqrt();
    x.iter().zip(gain).map(|(x, gain)| if root == 0.0 { 0.0 } else { x / root * gain }).collect()
}

/// LayerNorm of one row.
pub fn layer_norm(x: &[f64], gain: &[f64], bias: Option<&[f64]>, eps: f64) -> Vec<f64> {
    let mean = x.iter().sum::<f64>() / x.len() as f64;
    let centered: Vec<f64> = x.iter().map(|x| x - mean).collect();
    let scaled = rms_norm(&centered, gain, eps);
    scaled.iter().enumerate().map(|(i, y)| y + bias.map_or(0.0, |bias| bias[i])).collect()
}

/// The state of one head.
#[derive(Clone, Debug)]
pub struct Head {
    /// `[K, V + 1]`: `S`, with `z` as its last column.
    pub sums: Vec<f64>,
    /// V.
    pub value_dim: usize,
    /// φ.
    pub feature_map: fn(f64) -> f64,
}

impl Head {
    /// `S += φ(k) ⊗ v` and `z += φ(k)`.
    pub fn update(&mut self, k: &[f64], v: &[f64]) {
        for (row, &k) in self.sums.chunks_mut(self.value_dim + 1).zip(k) {
            let key = (self.feature_map)(k);
            row.iter_mut().zip(v).for_each(|(sum, v)| *sum += key * v);
            row[self.value_dim] += key;
        }
    }

    /// `φ(q)·S / (φ(q)·z + eps)`, undivided without `eps`, and 0 where the divisor is.
    pub fn query(&self, q: &[f64], eps: Option<f64>) -> Vec<f64> {
        let mut out = vec![0.0; self.value_dim + 1];
        for (row, &q) in self.sums.chunks(self.value_dim + 1).zip(q) {
            let query = (self.feature_map)(q);
            out.iter_mut().zip(row).for_each(|(out, sum)| *out += query * sum);
        }
        let divisor = eps.map_or(1.0, |eps| out[self.value_dim] + eps);
        out[..self.value_dim].iter().map(|sum| if divisor == 0.0 { 0.0 } else { sum / divisor }).collect()
    }
}

/// `x / √(Σx² + 1e-6)`.
pub fn l2_norm(x: &[f64]) -> Vec<f64> {
    let root = (dot(x, x) + 1e-6).sqrt();
    x.iter().map(|x| x / root).collect()
}

/// One token's change to a gated head's `state`, which is `[K, V]`.
///
/// `decay` is in log space: none, one value or K. With `beta`, the write follows the delta rule.
pub fn gated_update(state: &mut [f64], k: &[f64], v: &[f64], decay: &[f64], beta: Option<f64>) {
    for (row, decay) in state.chunks_mut(v.len()).zip(decay.iter().cycle()) {
        row.iter_mut().for_each(|value| *value *= decay.exp());
    }
    let written = match beta {
        Some(beta) => v.iter().zip(gated_query(state, k, 1.0)).map(|(v, held)| beta * (v - held)).collect(),
        None => v.to_vec(),
    };
    for (row, k) in state.chunks_mut(v.len()).zip(k) {
        row.iter_mut().zip(&written).for_each(|(value, written)| *value += k * written);
    }
}

/// [`gated_update`] without beta, whose transition also has the rank-1 term `b ⊗ a`.
pub fn dplr_update(state: &mut [f64], [k, v]: [&[f64]; 2], decay: &[f64], [a, b]: [&[f64]; 2]) {
    let read = gated_query(state, a, 1.0);
    gated_update(state, k, v, decay, None);
    gated_update(state, b, &read, &[], None);
}

/// Mamba-1's update of an `[N, channels]` state, whose `rates` have the same shape.
pub fn selective_update(state: &mut [f64], b: &[f64], x: &[f64], dt: &[f64], rates: &[f64]) {
    for (at, (value, rate)) in state.iter_mut().zip(rates).enumerate() {
        let (row, channel) = (at / x.len(), at % x.len());
        *value = (dt[channel] * rate).exp() * *value + b[row] * dt[channel] * x[channel];
    }
}

/// `scale · Sᵀq` for a `[K, V]` state.
pub fn gated_query(state: &[f64], q: &[f64], scale: f64) -> Vec<f64> {
    let mut out = vec![0.0; state.len() / q.len()];
    for (row, q) in state.chunks(out.len()).zip(q) {
        out.iter_mut().zip(row).for_each(|(out, value)| *out += scale * q * value);
    }
    out
}

/// Turns the columns `i` and `i + angles.len()` of a head by angle `i`, and multiplies them by `magnitude`.
pub fn rotate(head: &[f64], angles: &[f64], magnitude: f64) -> Vec<f64> {
    let mut turned = head.to_vec();
    for (i, angle) in angles.iter().enumerate() {
        let (a, b) = (head[i], head[i + angles.len()]);
        turned[i] = magnitude * (a * angle.cos() - b * angle.sin());
        turned[i + angles.len()] = magnitude * (a * angle.sin() + b * angle.cos());
    }
    turned
}

/// `softmax(scale · q·kᵀ) · v` for one query. Each of `cache` is a key, and then its value.
pub fn softmax_attention(q: &[f64], cache: &[Vec<f64>], scale: f64) -> Vec<f64> {
    let scores: Vec<_> = cache.iter().map(|row| scale * q.iter().zip(row).map(|(q, k)| q * k).sum::<f64>()).collect();
    let (total, mut out) = (log_sum_exp(&scores), vec![0.0; q.len()]);
    for (row, score) in cache.iter().zip(scores) {
        let weight = (score - total).exp();
        out.iter_mut().zip(&row[q.len()..]).for_each(|(out, v)| *out += weight * v);
    }
    out
}

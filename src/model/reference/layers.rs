//! The reference's layers that treat each token by itself.

use linattn_kernels::{
    Activation,
    reference::{self, widen},
};
use rayon::prelude::*;

use crate::{
    Linear, Norm,
    nn::{
        Ffn, Pointwise,
        ffn::{Experts, Mlp},
    },
};

/// A row for each token.
pub(super) type Rows = Vec<Vec<f64>>;

/// `f(column, value)` of every value.
pub(super) fn map(x: &Rows, f: impl Fn(usize, f64) -> f64) -> Rows {
    x.iter().map(|row| row.iter().enumerate().map(|(column, &value)| f(column, value)).collect()).collect()
}

/// `f(head)` of every run of `width` values.
pub(super) fn map_heads(x: &Rows, width: usize, f: impl Fn(&[f64]) -> Vec<f64>) -> Rows {
    x.iter().map(|row| row.chunks(width).flat_map(&f).collect()).collect()
}

pub(super) fn combine(a: &Rows, b: &Rows, f: impl Fn(f64, f64) -> f64) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| f(a, b)).collect()).collect()
}

pub(super) fn activate(activation: Activation) -> fn(f64) -> f64 {
    match activation {
        Activation::Identity => |x| x,
        Activation::Relu => reference::relu,
        Activation::EluPlusOne => reference::elu_plus_one,
        Activation::Gelu => reference::gelu,
        Activation::Silu => reference::silu,
    }
}

pub(super) fn pointwise(f: Pointwise, x: &Rows) -> Rows {
    map(x, |_, x| match f {
        Pointwise::Activation(activation) => activate(activation)(x),
        Pointwise::Curve(curve, factor) => reference::curve(curve, x) * f64::from(factor),
    })
}

pub(super) fn weight_row(linear: &Linear, output: usize) -> Vec<f64> {
    let mut row = vec![0.0; linear.inputs()];
    linear.weights.unpack_row(output, &mut row);
    widen(&row)
}

/// It widens a few rows of weights at a time, since a whole matrix might not fit in memory.
pub(super) fn linear(linear: &Linear, x: &Rows) -> Rows {
    const OUTPUTS: usize = 64;
    let part = |first: usize| -> Vec<f64> {
        let outputs = first..linear.outputs().min(first + OUTPUTS);
        let bias = linear.bias.as_ref().map(|bias| widen(&bias[outputs.clone()]));
        let weight: Vec<_> = outputs.flat_map(|output| weight_row(linear, output)).collect();
        x.iter().flat_map(|x| reference::project(x, &weight, bias.as_deref())).collect()
    };
    let parts: Vec<_> = (0..linear.outputs()).into_par_iter().step_by(OUTPUTS).map(part).collect();
    let of_row =
        |row: usize, part: &Vec<f64>| part[row * part.len() / x.len()..(row + 1) * part.len() / x.len()].to_vec();
    (0..x.len()).map(|row| parts.iter().flat_map(|part| of_row(row, part)).collect()).collect()
}

/// The norm of each row, or of each head if it is narrower.
pub(super) fn norm(norm: &Norm, x: &Rows) -> Rows {
    let (gain, bias, eps) = (widen(&norm.gain), norm.bias.as_deref().map(widen), f64::from(norm.eps));
    map_heads(x, gain.len(), |x| match norm.center {
        true => reference::layer_norm(x, &gain, bias.as_deref(), eps),
        false => reference::rms_norm(x, &gain, eps),
    })
}

pub(super) fn ffn(ffn: &Ffn, x: &Rows) -> Rows {
    match ffn {
        Ffn::Dense(weights) => mlp(weights, x),
        Ffn::Experts(weights) => experts(weights, x),
    }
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

fn experts(weights: &Experts, x: &Rows) -> Rows {
    let mut y = mlp(&weights.shared, x);
    for (y, gate) in y.iter_mut().zip(linear(&weights.shared_gate, x)) {
        y.iter_mut().for_each(|y| *y *= reference::sigmoid(gate[0]));
    }
    // For each expert: its tokens, with their probabilities.
    let mut chosen = vec![Vec::new(); weights.experts.len()];
    for (token, logits) in linear(&weights.router, x).iter().enumerate() {
        let mut ranked: Vec<_> = logits.iter().copied().enumerate().collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let among = if weights.renormalize { weights.top_k } else { ranked.len() };
        let total = reference::log_sum_exp(&ranked[..among].iter().map(|&(_, logit)| logit).collect::<Vec<_>>());
        ranked[..weights.top_k].iter().for_each(|&(expert, logit)| chosen[expert].push((token, (logit - total).exp())));
    }
    for (expert, chosen) in weights.experts.iter().zip(chosen).filter(|(_, chosen)| !chosen.is_empty()) {
        let results = mlp(expert, &chosen.iter().map(|&(token, _)| x[token].clone()).collect());
        for ((token, probability), result) in chosen.into_iter().zip(results) {
            y[token].iter_mut().zip(result).for_each(|(y, result)| *y += probability * result);
        }
    }
    y
}

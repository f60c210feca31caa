//! The reference's layers that treat each token by itself.

use linattn_kernels::{
    Activation,
    reference::{self, widen},
};
use rayon::prelude::*;

use crate::{
    Linear, Norm,
    nn::{
        Factored, LowRank, Pointwise, Rope,
        ffn::{Experts, Mlp, Router, Scoring},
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
        x.iter()
            .flat_map(|x| reference::project(x, &weight, bias.as_deref()))
            .map(|y| y * f64::from(linear.factor))
            .collect()
    };
    let parts: Vec<_> = (0..linear.outputs()).into_par_iter().step_by(OUTPUTS).map(part).collect();
    let of_row =
        |row: usize, part: &Vec<f64>| part[row * part.len() / x.len()..(row + 1) * part.len() / x.len()].to_vec();
    (0..x.len()).map(|row| parts.iter().flat_map(|part| of_row(row, part)).collect()).collect()
}

/// The norm of each row, or of each head if it is narrower.
pub(super) fn norm(norm: &Norm, x: &Rows) -> Rows {
    let (gain, bias, eps) = (widen(&norm.gain), norm.bias.as_deref().map(widen), f64::from(norm.eps));
    let group = |x: &[f64], at: usize| {
        let (gain, bias) = (&gain[at..][..x.len()], bias.as_ref().map(|bias| &bias[at..][..x.len()]));
        if norm.center { reference::layer_norm(x, gain, bias, eps) } else { reference::rms_norm(x, gain, eps) }
    };
    let starts = (0..gain.len()).step_by(norm.group);
    map_heads(x, gain.len(), |x| x.chunks(norm.group).zip(starts.clone()).flat_map(|(x, at)| group(x, at)).collect())
}

pub(super) fn low_rank(weights: &LowRank, x: &Rows) -> Rows {
    linear(&weights.up, &pointwise(weights.activation, &linear(&weights.down, x)))
}

pub(super) fn factored(weights: &Factored, x: &Rows) -> Rows {
    linear(&weights.up, &weights.down.iter().fold(x.clone(), |x, down| linear(down, &x)))
}

pub(super) fn mlp(mlp: &Mlp, x: &Rows) -> Rows {
    let hidden = match mlp {
        Mlp::Plain { up, activation, .. } => map(&linear(up, x), |_, x| activate(*activation)(x)),
        Mlp::SquaredRelu { up, .. } => pointwise(Pointwise::SQUARED_RELU, &linear(up, x)),
        Mlp::SwiGlu { gate, up, limits, .. } => {
            let [most_gate, most_up] = limits.map_or([f32::INFINITY; 2], |most| [most.gate, most.up]).map(f64::from);
            combine(&linear(gate, x), &linear(up, x), |gate, up| {
                reference::silu(gate.clamp(f64::NEG_INFINITY, most_gate)) * up.clamp(-most_up, most_up)
            })
        }
    };
    linear(mlp.down(), &hidden)
}

pub(super) fn experts(weights: &Experts, x: &Rows) -> Rows {
    // For each expert: its tokens, with their weights.
    let mut chosen = vec![Vec::new(); weights.experts.len()];
    for (token, logits) in linear(&weights.router.gate, x).iter().enumerate() {
        route(&weights.router, logits).into_iter().for_each(|(expert, weight)| chosen[expert].push((token, weight)));
    }
    let inputs = weights.latent.iter().fold(x.clone(), |x, [down, _]| linear(down, &x));
    let mut sum = map(&inputs, |_, _| 0.0);
    for (expert, chosen) in weights.experts.iter().zip(chosen).filter(|(_, chosen)| !chosen.is_empty()) {
        let results = mlp(expert, &chosen.iter().map(|&(token, _)| inputs[token].clone()).collect());
        for ((token, weight), result) in chosen.into_iter().zip(results) {
            sum[token].iter_mut().zip(result).for_each(|(sum, result)| *sum += weight * result);
        }
    }
    let mut shared = weights.shared.as_ref().map_or_else(|| map(x, |_, _| 0.0), |shared| mlp(shared, x));
    for (row, gate) in shared.iter_mut().zip(weights.shared_gate.iter().flat_map(|gate| linear(gate, x))) {
        row.iter_mut().for_each(|value| *value *= reference::sigmoid(gate[0]));
    }
    combine(&weights.latent.iter().fold(sum, |sum, [_, up]| linear(up, &sum)), &shared, |a, b| a + b)
}

/// One token's experts, with their weights.
fn route(router: &Router, logits: &[f64]) -> Vec<(usize, f64)> {
    let best_first = |scores: &[f64]| {
        let mut order: Vec<_> = (0..scores.len()).collect();
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        order
    };
    let (weights, mut order, scale): (Vec<_>, _, _) = match &router.scoring {
        Scoring::Softmax => {
            let total = reference::log_sum_exp(logits);
            (logits.iter().map(|logit| (logit - total).exp()).collect(), best_first(logits), 1.0)
        }
        Scoring::Sigmoid { bias, groups, top_groups, scale, .. } => {
            let weights: Vec<_> = logits.iter().copied().map(reference::sigmoid).collect();
            let scores: Vec<_> = weights.iter().zip(widen(bias)).map(|(weight, bias)| weight + bias).collect();
            let best_two = |group: &[f64]| best_first(group).iter().take(2).map(|&expert| group[expert]).sum();
            let size = scores.len() / groups;
            let (groups, mut order) =
                (best_first(&scores.chunks(size).map(best_two).collect::<Vec<_>>()), best_first(&scores));
            order.retain(|expert| groups[..*top_groups].contains(&(expert / size)));
            (weights, order, f64::from(*scale))
        }
    };
    order.truncate(router.top_k);
    let eps = if let Scoring::Sigmoid { eps, .. } = router.scoring { f64::from(eps) } else { 0.0 };
    let total = if router.renormalize { order.iter().map(|&expert| weights[expert]).sum::<f64>() + eps } else { 1.0 };
    order.into_iter().map(|expert| (expert, scale * weights[expert] / total)).collect()
}

/// The heads of the tokens from `position` on, turned.
pub(super) fn rotate(rope: &Rope, x: &Rows, head_dim: usize, position: u64) -> Rows {
    let turn = |(row, position): (&Vec<f64>, u64)| {
        let angles: Vec<_> = rope.frequencies.iter().map(|&each| Rope::angle(position, each)).collect();
        row.chunks(head_dim).flat_map(|head| reference::rotate(head, &angles, f64::from(rope.magnitude))).collect()
    };
    x.iter().zip(position..).map(turn).collect()
}

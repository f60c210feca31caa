//! The whole model in plain `f64`, token by token, with none of the kernels or their scheduling.

use linattn_kernels::{
    Activation,
    reference::{self, Head, widen},
};
use rayon::prelude::*;

use super::{Batch, Model, State};
use crate::{
    FeatureMap, Linear, Mode, Norm, Placement, Result,
    nn::{AttentionLayer, Mlp},
};

type Rows = Vec<Vec<f64>>;

/// The reference's own state of a stream: `[layer][head]`.
pub(crate) struct ReferenceState(Vec<Vec<Head>>);

impl ReferenceState {
    /// Starts from `state`, or from nothing.
    pub fn new(model: &Model, state: Option<&State>) -> Self {
        let [heads, key_dim, value_dim] = model.state_dims();
        let head_len = key_dim * (value_dim + 1);
        let feature_map = match model.config.attention.feature_map {
            FeatureMap::Elu => reference::elu_plus_one,
            FeatureMap::Relu => reference::relu,
            FeatureMap::Identity => |x| x,
        };
        let layer = |index: usize| {
            let mut plain = Vec::new();
            state.inspect(|state| state.layers[index].export(&mut plain));
            plain.resize(2 * heads * head_len, 0.0);
            let (sums, residues) = plain.split_at(heads * head_len);
            let totals: Vec<_> = widen(sums).iter().zip(widen(residues)).map(|(sum, residue)| sum + residue).collect();
            totals.chunks(head_len).map(|sums| Head { sums: sums.to_vec(), value_dim, feature_map }).collect()
        };
        Self((0..model.layers.len()).map(layer).collect())
    }
}

impl Model {
    /// What [`forward`](Self::forward) should give, from plain `f64` loops that share no arithmetic
    /// with it. It is about a hundred times slower.
    pub fn forward_reference(&self, batch: Batch<'_>) -> Result<Vec<f64>> {
        let width = self.config.d_model;
        batch.check(width)?;
        let mut y = vec![0.0; batch.x.len()];
        for rows in (0..batch.sequences).map(|sequence| batch.real_rows(sequence)) {
            let at = rows.start * width..rows.end * width;
            y[at.clone()].copy_from_slice(&self.advance_reference(&batch.x[at], &mut ReferenceState::new(self, None)));
        }
        Ok(y)
    }

    /// Continues one sequence.
    pub(crate) fn advance_reference(&self, x: &[f32], state: &mut ReferenceState) -> Vec<f64> {
        let mut x: Rows = x.chunks(self.config.d_model).map(widen).collect();
        for (layer, heads) in self.layers.iter().zip(&mut state.0) {
            let mut attend = |x: &Rows| attention(&layer.attention, x, heads);
            let Some(block) = &layer.residual else { return attend(&x).concat() };
            x = branch(block.placement, &block.attention_norm, &x, attend);
            if let Some((weights, norm)) = &block.mlp {
                x = branch(block.placement, norm, &x, |x| mlp(weights, x));
            }
        }
        self.final_norm.iter().fold(x, |x, last| norm(last, &x)).concat()
    }
}

fn combine(a: &Rows, b: &Rows, f: impl Fn(f64, f64) -> f64) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| f(a, b)).collect()).collect()
}

fn branch(placement: Placement, weights: &Norm, x: &Rows, mut f: impl FnMut(&Rows) -> Rows) -> Rows {
    match placement {
        Placement::Pre => combine(x, &f(&norm(weights, x)), |x, y| x + y),
        Placement::Post => norm(weights, &combine(x, &f(x), |x, y| x + y)),
    }
}

fn linear(linear: &Linear, x: &Rows) -> Rows {
    let (weight, bias) = (widen(&linear.weights.unpack()), linear.bias.as_deref().map(widen));
    x.par_iter().map(|x| reference::project(x, &weight, bias.as_deref())).collect()
}

fn norm(norm: &Norm, x: &Rows) -> Rows {
    let (gain, bias, eps) = (widen(&norm.gain), norm.bias.as_deref().map(widen), f64::from(norm.eps));
    let row = |x: &Vec<f64>| match norm.center {
        true => reference::layer_norm(x, &gain, bias.as_deref(), eps),
        false => reference::rms_norm(x, &gain, eps),
    };
    x.iter().map(row).collect()
}

fn mlp(mlp: &Mlp, x: &Rows) -> Rows {
    let hidden = match mlp {
        Mlp::Plain { up, activation, .. } => {
            let f = if *activation == Activation::Gelu { reference::gelu } else { reference::relu };
            linear(up, x).into_iter().map(|row| row.into_iter().map(f).collect()).collect()
        }
        Mlp::SwiGlu { gate, up, .. } => {
            combine(&linear(gate, x), &linear(up, x), |gate, up| reference::silu(gate) * up)
        }
    };
    linear(mlp.down(), &hidden)
}

fn attention(layer: &AttentionLayer, x: &Rows, heads: &mut [Head]) -> Rows {
    let (q, k, v) = (linear(&layer.q, x), linear(&layer.k, x), linear(&layer.v, x));
    let (mode, eps) = (layer.operator.mode, layer.operator.normalize.then_some(f64::from(layer.operator.eps)));
    let mut attended = vec![Vec::new(); x.len()];
    for (index, head) in heads.iter_mut().enumerate() {
        let at = index * head.value_dim..(index + 1) * head.value_dim;
        let mut seen = 0;
        for (token, out) in attended.iter_mut().enumerate() {
            let visible = match mode {
                Mode::Causal => token + 1,
                Mode::Strict => token,
                Mode::Bidirectional => x.len(),
            };
            (seen..visible).for_each(|key| head.update(&k[key][at.clone()], &v[key][at.clone()]));
            seen = visible;
            out.extend(head.query(&q[token][at.clone()], eps));
        }
        (seen..x.len()).for_each(|key| head.update(&k[key][at.clone()], &v[key][at.clone()]));
    }
    linear(&layer.o, &attended)
}

//! Manifold-constrained hyper-connections (DeepSeek-AI, 2025), as in GLM: a branch also mixes the streams with each
//! other, by a matrix whose rows and columns each sum to 1.

use super::{blend, run_apart};
use crate::{
    Linear, Norm, Precision,
    exec::{Exec, Scratch},
    nn::{Input, Residual, elementwise::add_scaled},
};

/// `streams = mixᵀ · streams + write · layer(layer_norm(read · streams))`. Each token has its own weights: `count` to
/// read, `count` to write, and `[count, count]` to mix.
#[derive(Clone, Debug)]
pub(crate) struct SinkhornConnection {
    pub count: usize,
    /// Over all the streams together.
    pub streams_norm: Norm,
    /// The weights' logits are `weights_proj(streams_norm(streams)) · scales + bases`.
    pub weights_proj: Linear,
    pub scales: Vec<f32>,
    pub bases: Vec<f32>,
    /// How often the columns are made to sum to 1, in turn with the rows. At least once.
    pub iterations: usize,
    pub eps: f32,
    pub layer_norm: Norm,
}

impl SinkhornConnection {
    pub(super) fn forward(&self, exec: Exec, streams: &mut [f32], layer: impl FnOnce(Residual<'_>)) {
        let (count, d_model, len) = (self.count, self.layer_norm.width(), self.bases.len());
        // Any error in these reaches everything that the streams hold.
        let normed = Input::normed(streams, Some(&self.streams_norm));
        let mut weights = self.weights_proj.apply(exec.with_precision(Precision::Exact), normed);
        exec.map_rows(&mut weights, len, |_, weights| weights.chunks_mut(len).for_each(|own| self.constrain(own)));

        let mut x = Scratch::new(streams.len() / count);
        blend(exec, streams, d_model, &mut x, |token, stream| weights[token * len + stream]);
        self.layer_norm.apply_in_place(exec, &mut x);
        let y = run_apart(&x, layer);

        exec.map_rows(streams, count * d_model, |tokens, streams| {
            for (token, streams) in tokens.zip(streams.chunks_mut(count * d_model)) {
                let (before, (write, mix)) =
                    (Scratch::copy_of(streams), weights[token * len + count..].split_at(count));
                streams.fill(0.0);
                for (to, stream) in streams.chunks_mut(d_model).enumerate() {
                    for (from, before) in before.chunks(d_model).enumerate() {
                        add_scaled(stream, mix[from * count + to], before);
                    }
                    add_scaled(stream, write[to], &y[token * d_model..]);
                }
            }
        });
    }

    /// Turns one token's projection into its weights.
    fn constrain(&self, weights: &mut [f32]) {
        let (count, eps, sigmoid) = (self.count, self.eps, |x: f32| 1.0 / (1.0 + (-x).exp()));
        weights.iter_mut().zip(&self.scales).zip(&self.bases).for_each(|((x, scale), base)| *x = *x * scale + base);
        let (read_and_write, mix) = weights.split_at_mut(2 * count);
        read_and_write[..count].iter_mut().for_each(|x| *x = sigmoid(*x) + eps);
        read_and_write[count..].iter_mut().for_each(|x| *x = 2.0 * sigmoid(*x));

        for row in mix.chunks_mut(count) {
            let largest = row.iter().copied().fold(f32::MIN, f32::max);
            row.iter_mut().for_each(|x| *x = (*x - largest).exp());
            let total: f32 = row.iter().sum();
            row.iter_mut().for_each(|x| *x = *x / total + eps);
        }
        for turn in 0..2 * self.iterations - 1 {
            let (line_step, step) = if turn % 2 == 0 { (1, count) } else { (count, 1) };
            for line in 0..count {
                let places = (0..count).map(|index| line * line_step + index * step);
                let total = places.clone().map(|at| mix[at]).sum::<f32>() + eps;
                places.for_each(|at| mix[at] /= total);
            }
        }
    }
}

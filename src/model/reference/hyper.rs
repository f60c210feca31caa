//! The reference of several residual streams, and of the layer that works on them all.

use linattn_kernels::reference::{self, widen};

use super::{
    layers::{Rows, combine, linear, map, norm, pointwise},
    memory::Memory,
};
use crate::nn::{
    Pointwise,
    ffn::NgramLayer,
    hyper::{GatedRead, HyperConnection, ResidualStreams, SinkhornConnection},
};

/// The mean of each row's `count` streams.
fn mean(x: &Rows, count: usize) -> Rows {
    x.iter().map(|row| blend(row, &vec![1.0 / count as f64; count])).collect()
}

/// The weighted sum of a row's streams.
fn blend(row: &[f64], weights: &[f64]) -> Vec<f64> {
    let width = row.len() / weights.len();
    (0..width).map(|column| row.chunks(width).zip(weights).map(|(x, weight)| weight * x[column]).sum()).collect()
}

/// Each row of `y` times each of its `weights`.
fn spread(y: &Rows, weights: &Rows) -> Rows {
    let row = |(y, weights): (&Vec<f64>, &Vec<f64>)| {
        weights.iter().flat_map(|weight| y.iter().map(move |y| weight * y)).collect()
    };
    y.iter().zip(weights).map(row).collect()
}

fn gated_read(read: &GatedRead, streams: &Rows) -> Rows {
    let x = norm(&read.norm, streams);
    let narrow = map(&linear(&read.down, &x), |_, x| reference::silu(x / read.count() as f64));
    mean(&combine(&x, &linear(&read.up, &narrow), |x, gate| x * reference::sigmoid(gate)), read.count())
}

pub(super) fn merge(ends: &ResidualStreams, streams: &Rows) -> Rows {
    ends.read.as_ref().map_or_else(|| mean(streams, ends.count), |read| gated_read(read, streams))
}

/// The streams after a branch with this `layer`.
pub(super) fn connect(connection: &HyperConnection, streams: &Rows, layer: impl FnOnce(&Rows) -> Rows) -> Rows {
    match connection {
        HyperConnection::Gated(gated) => {
            let logits = linear(&gated.inject, &norm(&gated.read.norm, streams));
            let weights = map(&logits, |_, x| 2.0 * reference::sigmoid(x / gated.read.count() as f64));
            combine(streams, &spread(&layer(&gated_read(&gated.read, streams)), &weights), |x, y| x + y)
        }
        HyperConnection::Sinkhorn(sinkhorn) => connect_and_mix(sinkhorn, streams, layer),
    }
}

fn connect_and_mix(connection: &SinkhornConnection, streams: &Rows, layer: impl FnOnce(&Rows) -> Rows) -> Rows {
    let (count, eps) = (connection.count, f64::from(connection.eps));
    let (scales, bases) = (widen(&connection.scales), widen(&connection.bases));
    let logits = linear(&connection.weights_proj, &norm(&connection.streams_norm, streams));
    let (mut x, mut write, mut mixed) = (Rows::new(), Rows::new(), Rows::new());
    for (row, logits) in streams.iter().zip(map(&logits, |column, x| x * scales[column] + bases[column])) {
        x.push(blend(row, &Vec::from_iter(logits[..count].iter().map(|&x| reference::sigmoid(x) + eps))));
        write.push(logits[count..2 * count].iter().map(|&x| 2.0 * reference::sigmoid(x)).collect());
        let softmax = |row: &[f64]| row.iter().map(|x| (x - reference::log_sum_exp(row)).exp() + eps).collect();
        let mut mix: Rows = logits[2 * count..].chunks(count).map(softmax).collect();
        // Each turn transposes the matrix and scales its rows, so it ends with a row for each stream that is written.
        for _ in 0..2 * connection.iterations - 1 {
            let total = |column: usize| mix.iter().map(|row| row[column]).sum::<f64>() + eps;
            mix = (0..count).map(|column| mix.iter().map(|row| row[column] / total(column)).collect()).collect();
        }
        mixed.push(mix.iter().flat_map(|weights| blend(row, weights)).collect());
    }
    combine(&mixed, &spread(&layer(&norm(&connection.layer_norm, &x)), &write), |x, y| x + y)
}

impl Memory {
    /// `queries` are the normed streams of the tokens `ids`.
    pub fn ngrams(&mut self, layer: &NgramLayer, queries: &Rows, ids: &[u32]) -> Rows {
        let (end_token, d_model) = (i64::from(layer.table.end_token), layer.value_proj.outputs());
        let mut embeddings = Rows::new();
        for &id in ids {
            let (recent, mut embedding) = (&mut self.histories[1], vec![0.0; layer.key_proj.inputs()]);
            recent.push(vec![(i64::from(id) - end_token) as f64]);
            layer
                .table
                .look_up(|back| end_token.wrapping_add(recent[recent.len() - 1 - back][0] as i64), &mut embedding);
            recent.remove(0);
            embeddings.push(widen(&embedding));
        }
        let products = combine(&norm(&layer.key_norm, &linear(&layer.key_proj, &embeddings)), queries, |k, q| k * q);
        let gate = |products: &[f64]| match products.iter().sum::<f64>() / (d_model as f64).sqrt() {
            0.0 => 0.5,
            score => reference::sigmoid(score.abs().max(1e-6).sqrt() * score.signum()),
        };
        let gates = products.iter().map(|row| row.chunks(d_model).map(gate).collect()).collect();
        let gated = spread(&linear(&layer.value_proj, &embeddings), &gates);
        let filtered = self.convolve(0, &layer.convolutions[0], norm(&layer.conv_norm, &gated));
        combine(&gated, &pointwise(Pointwise::SILU, &filtered), |gated, filtered| gated + filtered)
    }
}

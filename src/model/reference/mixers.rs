//! The reference's mixers.

use std::{array, mem};

use linattn_kernels::{
    Curve,
    reference::{self, Head, widen},
};

use super::layers::{Rows, activate, combine, linear, map, map_heads, norm, pointwise};
use crate::{
    GatedAttention, Linear, LinearAttention, Mode, Norm,
    nn::{
        LayerState, Mixer, Pointwise, QkvConvolution, Rope,
        mixer::{Attention, DeltaNet, FeatureLayer, GatedDeltaNet, Gla, LinearMixer},
    },
    ops::HeadLayout,
};

/// What one mixer remembers.
#[derive(Default)]
pub(super) struct Memory {
    /// For each value head: `[K, V]`, or `[K, V + 1]` with a normaliser.
    heads: Rows,
    /// The last inputs of the convolutions of q, k and v.
    histories: [Rows; 3],
    /// For each key/value head: each kept token's key and then its value.
    caches: Vec<Rows>,
}

impl Memory {
    pub fn new(mixer: &Mixer, state: &LayerState, tokens: u64) -> Self {
        let per_head =
            |all: Vec<f64>| all.chunks(all.len() / mixer.layout().value_heads).map(<[f64]>::to_vec).collect();
        match state {
            LayerState::Linear(state) => {
                let mut sums = widen(&state.to_array());
                let residues = sums.split_off(sums.len() / 2);
                sums.iter_mut().zip(residues).for_each(|(sum, residue)| *sum += residue);
                Self { heads: per_head(sums), ..Self::default() }
            }
            LayerState::Gated { matrices, history } => {
                let (mut history, filters) = (&history[..], mixer.convolution().and_then(|conv| conv.filters.as_ref()));
                let histories = array::from_fn(|index| {
                    let Some(filters) = filters.map(|all| &all[index]) else { return Vec::new() };
                    let own;
                    (own, history) = history.split_at(filters.history_len());
                    own.chunks(filters.channels()).map(widen).collect()
                });
                Self { heads: per_head(widen(matrices)), histories, ..Self::default() }
            }
            LayerState::Softmax(cache) => {
                let row = |head, token| {
                    let mut row = vec![0.0; 2 * cache.shape.head_dim];
                    cache.read(head, token, &mut row);
                    widen(&row)
                };
                let caches = (0..cache.heads()).map(|head| cache.kept(tokens).map(|token| row(head, token)).collect());
                Self { caches: caches.collect(), ..Self::default() }
            }
        }
    }

    /// The mixer's output for the tokens from `position` on.
    pub fn mix(&mut self, mixer: &Mixer, x: &Rows, position: u64) -> Rows {
        match mixer {
            Mixer::Linear(mixer) => self.linear_attention(mixer, x, position),
            Mixer::Gla(mixer) => self.gla(mixer, x),
            Mixer::DeltaNet(mixer) => self.delta_net(mixer, x),
            Mixer::GatedDeltaNet(mixer) => self.gated_delta_net(mixer, x),
            Mixer::Softmax(mixer) => self.softmax_attention(mixer, x, position),
        }
    }

    fn linear_attention(&mut self, mixer: &LinearMixer, x: &Rows, position: u64) -> Rows {
        let [mut q, mut k, v] = [&mixer.q_proj, &mixer.k_proj, &mixer.v_proj].map(|weights| linear(weights, x));
        if let Some(rope) = &mixer.rope {
            for (row, position) in [&mut q, &mut k].into_iter().flat_map(|rows| rows.iter_mut().zip(position..)) {
                let angles: Vec<_> = rope.frequencies.iter().map(|&each| Rope::angle(position, each)).collect();
                let rotate = |head| reference::rotate(head, &angles, f64::from(rope.magnitude));
                *row = row.chunks(mixer.layout.shape.key_dim).flat_map(rotate).collect();
            }
        }
        if let Some(features) = &mixer.features {
            let width = mixer.layout.shape.key_dim;
            (q, k) = (feature_layer(&features.q, q, width), feature_layer(&features.k, k, width));
        }
        let head = |[q, k, v, ..]: [Rows; 5], sums: &mut Vec<f64>| linear_head(mixer.operator, [q, k, v], sums);
        let out = self.each_head(mixer.layout, [&q, &k, &v], [None; 2], head);
        linear(&mixer.o_proj, &mixer.norm.iter().fold(out, |out, weights| norm(weights, &out)))
    }

    fn gla(&mut self, mixer: &Gla, x: &Rows) -> Rows {
        let [q, k, v] = self.qkv([&mixer.q_proj, &mixer.k_proj, &mixer.v_proj], &mixer.conv, x);
        let [q, k] = [q, k].map(|x| pointwise(mixer.feature_map, &x));
        let decay = map(&linear(&mixer.decay_up, &linear(&mixer.decay_down, x)), |column, x| {
            let decay = reference::curve(Curve::LogSigmoid, x) * f64::from(mixer.decay_factors[column]);
            decay.clamp(f64::from(mixer.decay_floor), f64::INFINITY)
        });
        let out = self.gated_attention(GatedAttention::new(), mixer.layout, [&q, &k, &v], [Some(&decay), None]);
        linear(&mixer.o_proj, &gated_norm(&mixer.norm, &out, (mixer.g_proj.as_ref(), Pointwise::SILU), x))
    }

    fn delta_net(&mut self, mixer: &DeltaNet, x: &Rows) -> Rows {
        let [mut q, mut k, v] = self.qkv([&mixer.q_proj, &mixer.k_proj, &mixer.v_proj], &mixer.conv, x);
        if let Some(divisor) = mixer.qk_divisor {
            [q, k] = [q, k].map(|x| map_heads(&x, mixer.layout.shape.key_dim, |head| reference::divide(head, divisor)));
        }
        let beta = match &mixer.beta.b_proj {
            Some(b_proj) => pointwise(Pointwise::Curve(Curve::Sigmoid, mixer.beta.largest), &linear(b_proj, x)),
            None => vec![vec![f64::from(mixer.beta.largest); mixer.layout.value_heads]; x.len()],
        };
        let out = self.gated_attention(mixer.operator(), mixer.layout, [&q, &k, &v], [None, Some(&beta)]);
        linear(&mixer.o_proj, &gated_norm(&mixer.norm, &out, (mixer.g_proj.as_ref(), Pointwise::SILU), x))
    }

    fn gated_delta_net(&mut self, mixer: &GatedDeltaNet, x: &Rows) -> Rows {
        let [q, k, v] = self.qkv([&mixer.q_proj, &mixer.k_proj, &mixer.v_proj], &mixer.conv, x);
        let beta = pointwise(Pointwise::Curve(Curve::Sigmoid, mixer.largest_beta), &linear(&mixer.b_proj, x));
        let decay =
            map(&linear(&mixer.a_proj, x), |head, a| f64::from(mixer.decay_rates[head]) * reference::softplus(a));
        let out =
            self.gated_attention(GatedDeltaNet::operator(), mixer.layout, [&q, &k, &v], [Some(&decay), Some(&beta)]);
        linear(&mixer.o_proj, &gated_norm(&mixer.norm, &out, (mixer.z_proj.as_ref(), mixer.gate_activation), x))
    }

    fn softmax_attention(&mut self, mixer: &Attention, x: &Rows, position: u64) -> Rows {
        let [mut q, mut k, v] = [&mixer.q_proj, &mixer.k_proj, &mixer.v_proj].map(|weights| linear(weights, x));
        if let Some([q_norm, k_norm]) = &mixer.qk_norms {
            (q, k) = (norm(q_norm, &q), norm(k_norm, &k));
        }
        let (operator, width, mut out) = (mixer.operator, mixer.operator.head_dim, Rows::new());
        for (token, position) in (0..x.len()).zip(position..) {
            let angles: Vec<_> = mixer.rope.frequencies.iter().map(|&each| Rope::angle(position, each)).collect();
            let rotate = |head| reference::rotate(head, &angles, f64::from(mixer.rope.magnitude));
            for ((cache, k), v) in self.caches.iter_mut().zip(k[token].chunks(width)).zip(v[token].chunks(width)) {
                cache.push([&rotate(k), v].concat());
                cache.drain(..cache.len().saturating_sub(operator.window.unwrap_or(usize::MAX)));
            }
            let attend = |(head, q): (usize, _)| {
                let cache: &Rows = &self.caches[head * operator.kv_heads / operator.query_heads];
                reference::softmax_attention(&rotate(q), cache, f64::from(operator.scale))
            };
            out.push(q[token].chunks(width).enumerate().flat_map(attend).collect());
        }
        linear(&mixer.o_proj, &gate(out, (mixer.gate_proj.as_ref(), Pointwise::SIGMOID), x))
    }

    fn qkv(&mut self, projections: [&Linear; 3], conv: &QkvConvolution, x: &Rows) -> [Rows; 3] {
        array::from_fn(|index| {
            let (mut rows, history) = (linear(projections[index], x), &mut self.histories[index]);
            if let Some(filters) = &conv.filters {
                let (taps, bias) = (widen(&filters[index].taps), widen(&filters[index].bias));
                for row in &mut rows {
                    history.push(mem::take(row));
                    *row = reference::convolve(history, &taps, &bias);
                    history.remove(0);
                }
            }
            pointwise(conv.activations[index], &rows)
        })
    }

    /// With the default scale, which every layer has. The gates are the decay and beta.
    fn gated_attention(
        &mut self,
        operator: GatedAttention,
        layout: HeadLayout,
        qkv: [&Rows; 3],
        gates: [Option<&Rows>; 2],
    ) -> Rows {
        let prepare = |x: &[f64]| if operator.qk_l2norm { reference::l2_norm(x) } else { x.to_vec() };
        let (width, scale) = (layout.shape.key_dim, (layout.shape.key_dim as f64).sqrt().recip());
        self.each_head(layout, qkv, gates, |[q, k, v, decay, beta], state| {
            let token = |t: usize| {
                reference::gated_update(state, &prepare(&k[t]), &v[t], &decay[t], beta[t].first().copied());
                q[t].chunks(width).flat_map(|q| reference::gated_query(state, &prepare(q), scale)).collect()
            };
            (0..q.len()).map(token).collect()
        })
    }

    /// Joins what `run` makes of each value head's q, k, v and gates. Its q has every query head that reads its state.
    fn each_head(
        &mut self,
        layout: HeadLayout,
        [q, k, v]: [&Rows; 3],
        gates: [Option<&Rows>; 2],
        run: impl Fn([Rows; 5], &mut Vec<f64>) -> Rows,
    ) -> Rows {
        let (mut out, none) = (vec![Vec::new(); q.len()], vec![Vec::new(); q.len()]);
        let part = |x: &Rows, index: usize, parts: usize| -> Rows {
            x.iter().map(|row| row[index * row.len() / parts..(index + 1) * row.len() / parts].to_vec()).collect()
        };
        for (head, state) in self.heads.iter_mut().enumerate() {
            let [q, k] = [q, k].map(|x| part(x, layout.key_head(head), layout.key_heads));
            let [v, decay, beta] =
                [Some(v), gates[0], gates[1]].map(|x| part(x.unwrap_or(&none), head, layout.value_heads));
            out.iter_mut().zip(run([q, k, v, decay, beta], state)).for_each(|(row, own)| row.extend(own));
        }
        out
    }
}

/// `out · activation(projection(x))`, if there is a projection.
fn gate(out: Rows, (projection, activation): (Option<&Linear>, Pointwise), x: &Rows) -> Rows {
    projection.iter().fold(out, |out, weights| combine(&out, &pointwise(activation, &linear(weights, x)), |a, b| a * b))
}

fn gated_norm(weights: &Norm, out: &Rows, output_gate: (Option<&Linear>, Pointwise), x: &Rows) -> Rows {
    gate(norm(weights, out), output_gate, x)
}

fn feature_layer(layer: &FeatureLayer, mut x: Rows, width: usize) -> Rows {
    if let (Some([a, b]), Some(first)) = (&layer.product, x.first()) {
        let heads = x.iter().flat_map(|row| row.chunks(width)).map(<[f64]>::to_vec).collect();
        let products = combine(&linear(a, &heads), &linear(b, &heads), |a, b| a * b);
        x = products.chunks(first.len() / width).map(<[_]>::concat).collect();
    }
    let x = pointwise(layer.activation, &x);
    layer.divisor.iter().fold(x, |x, &divisor| map_heads(&x, width, |head| reference::divide(head, divisor)))
}

fn linear_head(operator: LinearAttention, [q, k, v]: [Rows; 3], sums: &mut Vec<f64>) -> Rows {
    let (feature_map, value_dim) = (activate(operator.feature_map.activation()), v.first().map_or(0, Vec::len));
    let mut head = Head { sums: mem::take(sums), value_dim, feature_map };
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

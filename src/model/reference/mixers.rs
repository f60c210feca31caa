//! The reference's mixers.

use std::mem;

use linattn_kernels::{
    Curve,
    reference::{self, Head, widen},
};

use super::{
    attention::Seen,
    layers::{Rows, activate, combine, factored, linear, low_rank, map, map_heads, norm, pointwise, rotate},
    memory::Memory,
};
use crate::{
    GatedAttention, Linear, LinearAttention, Mode, Norm,
    nn::{
        Mixer, Pointwise,
        mixer::{Attention, DeltaNet, FeatureLayer, GatedDeltaNet, Gla, Kda, LinearMixer, Retention, Rwkv7},
    },
};

/// What a layer hands on to later ones.
#[derive(Default)]
pub(super) struct Passed {
    /// Those of RWKV-7's first layer.
    first_values: Option<Rows>,
    /// What the last indexer chose.
    seen: Option<Seen>,
}

impl Memory {
    /// The mixer's output for the tokens from `position` on.
    pub fn mix(&mut self, mixer: &Mixer, x: &Rows, position: u64, passed: &mut Passed) -> Rows {
        match mixer {
            Mixer::Linear(mixer) => self.linear_attention(mixer, x, position),
            Mixer::Gla(mixer) => self.gla(mixer, x),
            Mixer::DeltaNet(mixer) => self.delta_net(mixer, x),
            Mixer::GatedDeltaNet(mixer) => self.gated_delta_net(mixer, x),
            Mixer::Kda(mixer) => self.kda(mixer, x),
            Mixer::Retention(mixer) => self.retention(mixer, x, position),
            Mixer::ShortConv(mixer) => self.short_conv(mixer, x),
            Mixer::Mamba(mixer) => self.mamba(mixer, x),
            Mixer::Mamba2(mixer) => self.mamba2(mixer, x),
            Mixer::Rwkv7(mixer) => self.rwkv7(mixer, x, &mut passed.first_values),
            Mixer::Softmax(mixer) => self.softmax_attention(mixer, x, position, None),
            Mixer::Sparse(mixer) => {
                let seen = self.choose(&mixer.indexer, x, x, position);
                self.softmax_attention(&mixer.attention, x, position, Some(&seen))
            }
            Mixer::Latent(mixer) => self.latent_attention(mixer, x, position, &mut passed.seen),
        }
    }

    fn linear_attention(&mut self, mixer: &LinearMixer, x: &Rows, position: u64) -> Rows {
        let [mut q, mut k, v] = [&mixer.q_proj, &mixer.k_proj, &mixer.v_proj].map(|weights| linear(weights, x));
        if let Some(rope) = &mixer.rope {
            [q, k] = [q, k].map(|x| rotate(rope, &x, mixer.layout.shape.key_dim, position));
        }
        if let Some(features) = &mixer.features {
            let width = mixer.layout.shape.key_dim;
            (q, k) = (feature_layer(&features.q, q, width), feature_layer(&features.k, k, width));
        }
        let head = |qkv, []: [Rows; 0], sums: &mut Vec<f64>| linear_head(mixer.operator, qkv, sums);
        let out = self.each_head(mixer.layout, [&q, &k, &v], [], head);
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
        linear(&mixer.o_proj, &gated_norm(&mixer.norm, &out, mixer.g_proj.as_ref(), Pointwise::SILU, x))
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
        linear(&mixer.o_proj, &gated_norm(&mixer.norm, &out, mixer.g_proj.as_ref(), Pointwise::SILU, x))
    }

    fn gated_delta_net(&mut self, mixer: &GatedDeltaNet, x: &Rows) -> Rows {
        let [q, k, v] = self.qkv([&mixer.q_proj, &mixer.k_proj, &mixer.v_proj], &mixer.conv, x);
        let beta = pointwise(Pointwise::Curve(Curve::Sigmoid, mixer.largest_beta), &linear(&mixer.b_proj, x));
        let decay =
            map(&linear(&mixer.a_proj, x), |head, a| f64::from(mixer.decay_rates[head]) * reference::softplus(a));
        let out =
            self.gated_attention(GatedDeltaNet::operator(), mixer.layout, [&q, &k, &v], [Some(&decay), Some(&beta)]);
        linear(&mixer.o_proj, &gated_norm(&mixer.norm, &out, mixer.z_proj.as_ref(), mixer.gate_activation, x))
    }

    fn kda(&mut self, mixer: &Kda, x: &Rows) -> Rows {
        let [q, k, v] = self.qkv([&mixer.q_proj, &mixer.k_proj, &mixer.v_proj], &mixer.conv, x);
        let beta = pointwise(Pointwise::Curve(Curve::Sigmoid, mixer.largest_beta), &linear(&mixer.b_proj, x));
        let decay = map(&factored(&mixer.f_proj, x), |column, f| {
            let rate = f64::from(mixer.decay_rates[column]);
            let bounded = |lowest| f64::from(lowest) * reference::sigmoid(-rate * f);
            mixer.lowest_decay.map_or(rate * reference::softplus(f), bounded)
        });
        let out =
            self.gated_attention(GatedDeltaNet::operator(), mixer.layout, [&q, &k, &v], [Some(&decay), Some(&beta)]);
        let gated =
            combine(&norm(&mixer.norm, &out), &factored(&mixer.g_proj, x), |out, g| out * reference::sigmoid(g));
        linear(&mixer.o_proj, &gated)
    }

    fn retention(&mut self, mixer: &Retention, x: &Rows, position: u64) -> Rows {
        let (shape, decay) = (mixer.layout.shape, vec![widen(&mixer.decays); x.len()]);
        let [q, k, v] = self.qkv([&mixer.q_proj, &mixer.k_proj, &mixer.v_proj], &mixer.conv, x);
        let [q, k] = [q, k].map(|x| rotate(&mixer.rope, &pointwise(mixer.feature_map, &x), shape.key_dim, position));
        let [k, v] = [(k, shape.key_dim), (v, shape.value_dim)]
            .map(|(x, width)| map_heads(&x, width, |head| head.repeat(mixer.group)));
        let out = self.gated_attention(GatedAttention::new(), mixer.layout, [&q, &k, &v], [Some(&decay), None]);
        linear(&mixer.o_proj, &gated_norm(&mixer.norm, &out, mixer.g_proj.as_ref(), Pointwise::SILU, x))
    }

    fn rwkv7(&mut self, mixer: &Rwkv7, x: &Rows, first_values: &mut Option<Rows>) -> Rows {
        let product = |a: &Rows, b: &Rows| combine(a, b, |a, b| a * b);
        let scaled = |x: &Rows, factors: &[f32]| map(x, |column, x| x * f64::from(factors[column]));
        let (shape, [x_r, x_w, x_k, x_v, x_a, x_g]) = (mixer.layout.shape, self.shift(&mixer.shift, x));
        let (r, k, mut v) = (linear(&mixer.r_proj, &x_r), linear(&mixer.k_proj, &x_k), linear(&mixer.v_proj, &x_v));
        let first = first_values.get_or_insert_with(|| v.clone());
        if let Some(v_lora) = &mixer.v_lora {
            let share = pointwise(Pointwise::SIGMOID, &low_rank(v_lora, &x_v));
            v = combine(&v, &product(&combine(first, &v, |first, v| first - v), &share), |v, step| v + step);
        }
        let decay = pointwise(Rwkv7::DECAY, &low_rank(&mixer.w_lora, &x_w));
        let a = pointwise(Pointwise::SIGMOID, &low_rank(&mixer.a_lora, &x_a));
        let removal =
            map_heads(&scaled(&k, &mixer.k_k), shape.key_dim, |head| reference::divide(head, mixer.key_divisor));
        let k = product(&k, &map(&a, |column, a| 1.0 + (a - 1.0) * f64::from(mixer.k_a[column])));
        let gates = [&decay, &removal, &combine(&removal, &a, |removal, a| -removal * a)];
        let out = self.each_head(mixer.layout, [&r, &k, &v], gates.map(Some), |[r, k, v], [decay, a, b], state| {
            let token = |t: usize| {
                reference::dplr_update(state, [&k[t], &v[t]], &decay[t], [&a[t], &b[t]]);
                reference::gated_query(state, &r[t], 1.0)
            };
            (0..r.len()).map(token).collect()
        });
        let terms = scaled(&product(&r, &k), &mixer.r_k);
        let bonus = map_heads(&terms, shape.key_dim, |head| vec![head.iter().sum(); shape.value_dim]);
        let out = combine(&norm(&mixer.norm, &out), &product(&bonus, &v), |out, bonus| out + bonus);
        linear(&mixer.o_proj, &product(&out, &low_rank(&mixer.g_lora, &x_g)))
    }

    fn softmax_attention(&mut self, mixer: &Attention, x: &Rows, position: u64, seen: Option<&Seen>) -> Rows {
        let [mut q, mut k, v] = [&mixer.q_proj, &mixer.k_proj, &mixer.v_proj].map(|weights| linear(weights, x));
        if let Some([q_norm, k_norm]) = &mixer.qk_norms {
            (q, k) = (norm(q_norm, &q), norm(k_norm, &k));
        }
        if let Some(rope) = &mixer.rope {
            [q, k] = [q, k].map(|x| rotate(rope, &x, mixer.operator.head_dim, position));
        }
        let out = self.attend(mixer.operator, [&q, &k, &v], seen);
        linear(&mixer.o_proj, &gate(out, mixer.gate_proj.as_ref(), Pointwise::SIGMOID, x))
    }
}

/// `out · activation(projection(x))`, if there is a projection. Neighbouring columns may share a value of it.
fn gate(out: Rows, projection: Option<&Linear>, activation: Pointwise, x: &Rows) -> Rows {
    let (Some(weights), Some(first)) = (projection, out.first()) else { return out };
    let gates = pointwise(activation, &linear(weights, x));
    combine(&out, &map_heads(&gates, 1, |gate| gate.repeat(first.len() / weights.outputs())), |a, b| a * b)
}

fn gated_norm(weights: &Norm, out: &Rows, projection: Option<&Linear>, activation: Pointwise, x: &Rows) -> Rows {
    gate(norm(weights, out), projection, activation, x)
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

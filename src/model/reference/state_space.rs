//! The reference's Mambas, and the short convolution that LFM has in their place.

use linattn_kernels::{
    Curve,
    reference::{self, widen},
};

use super::{
    layers::{Rows, combine, linear, map, map_heads, norm, pointwise},
    memory::Memory,
};
use crate::nn::{
    Pointwise,
    mixer::{GateNorm, Mamba, Mamba2, ShortConv},
};

fn product(a: &Rows, b: &Rows) -> Rows {
    combine(a, b, |a, b| a * b)
}

impl Memory {
    pub fn short_conv(&mut self, mixer: &ShortConv, x: &Rows) -> Rows {
        let [b, c, x] = [&mixer.b_proj, &mixer.c_proj, &mixer.x_proj].map(|weights| linear(weights, x));
        linear(&mixer.o_proj, &product(&c, &self.convolve(0, &mixer.conv, product(&b, &x))))
    }

    pub fn mamba(&mut self, mixer: &Mamba, x: &Rows) -> Rows {
        let gate = pointwise(Pointwise::SILU, &linear(&mixer.z_proj, x));
        let x = pointwise(Pointwise::SILU, &self.convolve(0, &mixer.conv, linear(&mixer.x_proj, x)));
        let mut selected = mixer.selections.each_ref().map(|weights| linear(weights, &x));
        for (weights, rows) in mixer.selection_norms.iter().flatten().zip(&mut selected) {
            *rows = norm(weights, rows);
        }
        let ([dt, b, c], rates) = (selected, widen(&mixer.scan.decay_rates));
        let dt = pointwise(Pointwise::Curve(Curve::Softplus, 1.0), &linear(&mixer.dt_proj, &dt));
        let out = self.each_head(mixer.layout, [&c, &b, &x], [Some(&dt)], |[c, b, x], [dt], state| {
            let token = |t: usize| {
                reference::selective_update(state, &b[t], &x[t], &dt[t], &rates);
                reference::gated_query(state, &c[t], 1.0)
            };
            (0..x.len()).map(token).collect()
        });
        let out = combine(&out, &map(&x, |channel, x| x * f64::from(mixer.scan.skip[channel])), |out, x| out + x);
        linear(&mixer.o_proj, &product(&out, &gate))
    }

    pub fn mamba2(&mut self, mixer: &Mamba2, x: &Rows) -> Rows {
        let (width, [shortest, longest]) = (mixer.layout.shape.value_dim, mixer.dt_limits.map(f64::from));
        let [q, k, v] = self.qkv([&mixer.q_proj, &mixer.k_proj, &mixer.v_proj], &mixer.conv, x);
        let dt = map(&linear(&mixer.dt_proj, x), |_, dt| reference::softplus(dt).clamp(shortest, longest));
        let decay = map(&dt, |head, dt| dt * f64::from(mixer.decay_rates[head]));
        let written = product(&v, &map_heads(&dt, 1, |dt| dt.repeat(width)));
        let out = self.gated_attention(Mamba2::operator(), mixer.layout, [&q, &k, &written], [Some(&decay), None]);
        let out = combine(&out, &map(&v, |column, v| v * f64::from(mixer.skip[column / width])), |out, v| out + v);
        let gate = pointwise(Pointwise::SILU, &linear(&mixer.z_proj, x));
        let gated = match &mixer.norm {
            None => product(&out, &gate),
            Some((GateNorm::Before, weights)) => product(&norm(weights, &out), &gate),
            Some((GateNorm::After, weights)) => norm(weights, &product(&out, &gate)),
        };
        linear(&mixer.o_proj, &gated)
    }
}

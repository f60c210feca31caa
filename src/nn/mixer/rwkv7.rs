//! RWKV-7's time mixing (Peng and others, 2025). The paper's receptance r is the query.

use linattn_kernels::{Curve, Divisor, MatMut};

use crate::{
    GatedAttention, Linear, Norm,
    exec::{Exec, Scratch},
    nn::{LowRank, Pointwise, Residual, Sequences, TokenShift, elementwise::add_scaled, sequences::Gated},
    ops::HeadLayout,
};

#[derive(Clone, Debug)]
pub(crate) struct Rwkv7 {
    pub layout: HeadLayout,
    /// The inputs of r, w, k, v, a and g.
    pub shift: TokenShift<6>,
    pub r_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    /// The decay.
    pub w_lora: LowRank,
    /// How much of the first layer's values to take. That layer has none.
    pub v_lora: Option<LowRank>,
    /// The learning rate of each key channel.
    pub a_lora: LowRank,
    /// The output gate.
    pub g_lora: LowRank,
    /// Each of these three has a value for every key channel.
    pub k_k: Vec<f32>,
    pub k_a: Vec<f32>,
    pub r_k: Vec<f32>,
    /// What each head of the removal key is divided by.
    pub key_divisor: Divisor,
    /// In a group for each head.
    pub norm: Norm,
    pub o_proj: Linear,
}

impl Rwkv7 {
    /// `−exp(−0.5) · sigmoid(w)`.
    pub const DECAY: Pointwise = Pointwise::Curve(Curve::Sigmoid, -0.606_530_66);

    pub fn operator() -> GatedAttention {
        GatedAttention::new().with_scale(1.0)
    }

    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        let (key_dim, value_dim) = (self.layout.shape.key_dim, self.layout.shape.value_dim);
        let [x_r, x_w, x_k, x_v, x_a, x_g] = self.shift.forward(exec, residual.input(), sequences);
        let (r, k, mut v) =
            (self.r_proj.apply(exec, &x_r), self.k_proj.apply(exec, &x_k), self.v_proj.apply(exec, &x_v));
        let (decay, a) =
            (self.w_lora.apply(exec, &x_w, Self::DECAY), self.a_lora.apply(exec, &x_a, Pointwise::SIGMOID));

        // v += (first layer's v − v) · sigmoid(v_lora(x))
        match self.v_lora.as_ref().zip(sequences.first_values.as_deref()) {
            None => sequences.first_values = Some(Scratch::copy_of(&v)),
            Some((v_lora, first)) => {
                let share = v_lora.apply(exec, &x_v, Pointwise::SIGMOID);
                v = combine(exec, v.len() / sequences.rows(), [&v, first, &share], |[v, first, share]| {
                    v + (first - v) * share
                });
            }
        }

        // removal = normalize(k · k_k), head by head;  k = k · (1 + (a − 1) · k_a)
        let width = self.layout.key_width();
        let mut removal = combine(exec, width, [&k, &self.k_k], |[k, k_k]| k * k_k);
        exec.map_rows(&mut removal, key_dim, |_, heads| {
            exec.kernels.divide_rows(self.key_divisor, MatMut::new(heads, key_dim))
        });
        let k = combine(exec, width, [&k, &a, &self.k_a], |[k, a, k_a]| k * (1.0 + (a - 1.0) * k_a));

        // S ← exp(decay)·S − (removal · a) ⊗ Sᵀremoval + k ⊗ v;  out = Sᵀr
        let erased = combine(exec, width, [&removal, &a], |[removal, a]| -removal * a);
        let inputs = Gated::new(Self::operator(), self.layout, [&r, &k, &v]);
        let inputs = Gated { decay: Some(&decay), rank_one: Some([&removal, &erased]), ..inputs };

        // out = (group_norm(out) + Σ(r · k · r_k) · v) · g_lora(x), with a sum for each head
        let bonus = combine(exec, width, [&r, &k, &self.r_k], |[r, k, r_k]| r * k * r_k);
        let gate = self.g_lora.apply(exec, &x_g, Pointwise::IDENTITY);
        let out = sequences.gated_attention(exec, inputs, Some(&self.o_proj), &|out| {
            let (rows, columns, v, gate) = (out.rows(), out.cols(), out.of(&v), out.of(&gate));
            self.norm.write_from(exec, columns.start, None, out.values.reborrow());
            for (own, row) in rows.enumerate() {
                let bonus = bonus[row * width + columns.start / value_dim * key_dim..].chunks(key_dim);
                let heads = out.values.row(own).chunks_mut(value_dim).zip(v.row(own).chunks(value_dim));
                heads.zip(bonus).for_each(|((out, v), bonus)| add_scaled(out, bonus.iter().sum(), v));
            }
            exec.kernels.multiply(out.values.reborrow(), gate);
        });
        self.o_proj.write(exec, &out, residual.output());
    }

    pub(super) fn flops_per_token(&self) -> usize {
        let full = [&self.r_proj, &self.k_proj, &self.v_proj, &self.o_proj].map(Linear::flops_per_row);
        let low_rank = [&self.w_lora, &self.a_lora, &self.g_lora].into_iter().chain(&self.v_lora);
        // The transition reads and writes the state too.
        full.into_iter().chain(low_rank.map(LowRank::flops_per_row)).sum::<usize>() + self.layout.flops(2, 2)
    }
}

/// `f` of the inputs, value by value. The first has a row of `width` for each token; any other may be one row for all.
fn combine<const N: usize>(
    exec: Exec,
    width: usize,
    inputs: [&[f32]; N],
    f: impl Fn([f32; N]) -> f32 + Sync,
) -> Scratch {
    let mut y = Scratch::new(inputs[0].len());
    exec.map_rows(&mut y, width, |rows, y| {
        for (row, y) in rows.zip(y.chunks_exact_mut(width)) {
            let inputs = inputs.map(|x| &x[row * width % x.len()..][..y.len()]);
            y.iter_mut().enumerate().for_each(|(column, y)| *y = f(inputs.map(|x| x[column])));
        }
    });
    y
}

//! Plain linear attention (Katharopoulos and others, 2020).

use linattn_kernels::{Divisor, MatMut};

use super::flops_of;
use crate::{
    Linear, LinearAttention, Norm,
    exec::{Exec, Scratch},
    nn::{
        Input, Pointwise, Residual, Role, Rope, Sequences,
        project::{plain, project_each},
    },
    ops::HeadLayout,
};

/// Additive writes, without decay.
#[derive(Clone, Debug)]
pub(crate) struct LinearMixer {
    pub operator: LinearAttention,
    pub layout: HeadLayout,
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    /// It turns q and k before any feature map.
    pub rope: Option<Rope>,
    /// Feature maps that the operator does not have.
    pub features: Option<QkFeatures>,
    /// As wide as one head.
    pub norm: Option<Norm>,
    pub o_proj: Linear,
}

#[derive(Clone, Debug)]
pub(crate) struct QkFeatures {
    pub q: FeatureLayer,
    pub k: FeatureLayer,
}

/// For each head: `activation(a(head) · b(head)) / divisor`, where any step may be absent.
#[derive(Clone, Debug)]
pub(crate) struct FeatureLayer {
    /// The square matrices a and b.
    pub product: Option<[Linear; 2]>,
    pub activation: Pointwise,
    pub divisor: Option<Divisor>,
}

impl LinearMixer {
    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        let (has_queries, has_keys) = (sequences.role != Role::Keys, sequences.role != Role::Queries);
        let inputs = [(&self.q_proj, has_queries), (&self.k_proj, has_keys), (&self.v_proj, has_keys)];
        let [mut q, mut k, v] =
            project_each(exec, residual.input(), inputs.map(|(linear, needed)| plain(needed.then_some(linear))));
        if let Some(rope) = &self.rope {
            rope.apply(exec, sequences, self.layout.shape.key_dim, [&mut q, &mut k]);
        }
        if let Some(features) = &self.features {
            q = features.q.forward(exec, q, self.layout.shape.key_dim);
            k = features.k.forward(exec, k, self.layout.shape.key_dim);
        }

        // S ← S + φ(k) ⊗ v;  z ← z + φ(k);  out = φ(q)·S / (φ(q)·z + eps)
        let out = sequences.linear_attention(exec, self.operator, self.layout, [&q, &k, &v]);

        if has_queries {
            self.o_proj.write(exec, Input::normed(&out, self.norm.as_ref()), residual.output());
        }
    }

    pub(super) fn flops_per_token(&self) -> usize {
        let products =
            |layer: &FeatureLayer, heads| layer.product.as_ref().map_or(0, |[a, _]| 2 * heads * a.flops_per_row());
        let features = self
            .features
            .as_ref()
            .map_or(0, |QkFeatures { q, k }| products(q, self.layout.query_heads) + products(k, self.layout.key_heads));
        flops_of([&self.q_proj, &self.k_proj, &self.v_proj, &self.o_proj].map(plain))
            + features
            + self.layout.flops(1, 1)
    }
}

impl FeatureLayer {
    fn forward(&self, exec: Exec, mut x: Scratch, head_dim: usize) -> Scratch {
        if let Some([a, b]) = &self.product {
            let factors;
            [x, factors] = project_each(exec, (&x).into(), [plain(a), plain(b)]);
            exec.map_rows(&mut x, 1, |at, x| x.iter_mut().zip(&factors[at]).for_each(|(x, factor)| *x *= factor));
        }
        self.activation.apply(exec, &mut x);
        if let Some(divisor) = self.divisor {
            exec.map_rows(&mut x, head_dim, |_, heads| exec.kernels.divide_rows(divisor, MatMut::new(heads, head_dim)));
        }
        x
    }
}

//! What fla's recurrent layers have in common, under the names that they share.

use linattn_kernels::{Activation, Curve, StateShape};

use crate::{
    Error, Linear, Norm, Result,
    arch::{Fields, Size, attention::check_groups},
    nn::{Convolution, Pointwise, QkvConvolution},
    ops::HeadLayout,
    weights::Weights,
};

/// The values of `feature_map` in GLA and RetNet.
pub(super) const FEATURE_MAPS: &[(&str, Pointwise)] = &[
    ("null", Pointwise::IDENTITY),
    ("relu", Pointwise::Activation(Activation::Relu)),
    ("silu", Pointwise::SILU),
    ("swish", Pointwise::SILU),
    ("sigmoid", Pointwise::SIGMOID),
    ("logsigmoid", Pointwise::Curve(Curve::LogSigmoid, 1.0)),
    ("sqrelu", Pointwise::Curve(Curve::SquaredRelu, 1.0)),
    ("gelu", Pointwise::Curve(Curve::TanhGelu, 1.0)),
];

/// The heads that `num_heads`, `expand_k` and `expand_v` give, from their defaults.
pub(super) fn expanded_heads(
    fields: &mut Fields,
    d_model: usize,
    heads: usize,
    [expand_k, expand_v]: [f64; 2],
) -> Result<HeadLayout> {
    let heads = fields.size("num_heads", heads)?;
    let key_dim = fields.expanded("expand_k", expand_k, d_model, heads)? / heads;
    let value_dim = fields.expanded("expand_v", expand_v, d_model, heads)? / heads;
    Ok(HeadLayout::new([heads; 3], StateShape { key_dim, value_dim }))
}

/// The heads that `num_heads`, `head_dim`, `expand_v` and `num_v_heads` give, from the defaults of the first three.
pub(super) fn sized_heads(fields: &mut Fields, heads: usize, head_dim: usize, expand_v: f64) -> Result<HeadLayout> {
    let (heads, key_dim) = (fields.size("num_heads", heads)?, fields.size("head_dim", head_dim)?);
    let value_heads = fields.size("num_v_heads", heads)?;
    check_groups(Size::of("num_v_heads", value_heads), Size::of("num_heads", heads))?;
    let shape = StateShape { key_dim, value_dim: fields.expanded("expand_v", expand_v, key_dim, 1)? };
    Ok(HeadLayout::new([heads, heads, value_heads], shape))
}

/// Applies `num_kv_heads`.
pub(super) fn share_keys_and_values(fields: &mut Fields, layout: HeadLayout) -> Result<HeadLayout> {
    let (heads, shared) = (layout.query_heads, fields.size("num_kv_heads", layout.query_heads)?);
    check_groups(Size::of("num_heads", heads), Size::of("num_kv_heads", shared))?;
    Ok(HeadLayout { key_heads: shared, value_heads: shared, ..layout })
}

/// The taps of the short convolutions, if there are any.
pub(super) fn conv_taps(fields: &mut Fields, by_default: bool) -> Result<Option<usize>> {
    let taps = fields.flag("use_short_conv", by_default)?.then(|| fields.size("conv_size", 4)).transpose()?;
    // Early releases of fla could convolve the layer's input, once, in place of q, k and v.
    if taps.is_some() && fields.flag("share_conv_kernel", false)? {
        return Err(Error::format("share_conv_kernel is true, but one convolution for q, k and v is not supported"));
    }
    fields.ignore(&["conv_size", "share_conv_kernel"]);
    Ok(taps)
}

/// 2 if the delta rule's transition may have negative eigenvalues, and otherwise 1.
pub(super) fn largest_beta(fields: &mut Fields) -> Result<f32> {
    Ok(if fields.flag("allow_neg_eigval", false)? { 2.0 } else { 1.0 })
}

/// The weights of one recurrent layer. The order in which they are taken is part of the model's fingerprint.
pub(super) struct Layer<'a, 'b> {
    pub weights: &'a mut Weights<'b>,
    /// The layer's module.
    pub at: String,
    pub d_model: usize,
    pub norm_eps: f32,
    pub layout: HeadLayout,
}

impl Layer<'_, '_> {
    pub fn name(&self, module: &str) -> String {
        format!("{}.{module}", self.at)
    }

    pub fn linear(&mut self, module: &str, shape: [usize; 2]) -> Result<Linear> {
        self.weights.linear(&self.name(module), shape)
    }

    /// A projection of the layer's input.
    pub fn input(&mut self, module: &str, outputs: usize) -> Result<Linear> {
        self.linear(module, [outputs, self.d_model])
    }

    /// The projections of q, k and v, and their convolutions if there are `taps`.
    pub fn qkv(&mut self, taps: Option<usize>, activations: [Pointwise; 3]) -> Result<([Linear; 3], QkvConvolution)> {
        let (layout, mut filters) = (self.layout, Vec::<Convolution>::new());
        let mut projection = |letter: &str, width| -> Result<_> {
            let projection = self.input(&format!("{letter}_proj"), width)?;
            if let Some(taps) = taps {
                filters.extend(self.weights.convolutions(&self.name(&format!("{letter}_conv1d")), [width], taps)?);
            }
            Ok(projection)
        };
        let q = projection("q", layout.query_width())?;
        let projections = [q, projection("k", layout.key_width())?, projection("v", layout.value_width())?];
        Ok((projections, QkvConvolution { filters: filters.try_into().ok(), activations }))
    }

    pub fn output_gate(&mut self, wanted: bool) -> Result<Option<Linear>> {
        wanted.then(|| self.input("g_proj", self.layout.output_width())).transpose()
    }

    /// The RMSNorm of each head, whose gain is in `module`, or is 1.
    pub fn head_norm(&mut self, module: Option<&str>) -> Result<Norm> {
        let width = self.layout.shape.value_dim;
        let gain =
            module.map_or_else(|| Ok(vec![1.0; width]), |module| self.weights.gain(&self.name(module), width))?;
        Norm::rms(&gain, self.norm_eps)
    }

    /// The output gate and the norm of GLA and RetNet. Which name the norm has depends on `fuse_norm`, which changes
    /// nothing else.
    pub fn gate_and_norm(&mut self, gated: bool, affine: bool) -> Result<(Option<Linear>, Norm)> {
        let is_fused = gated && !self.weights.has(&self.name("g_norm"));
        let gate = self.output_gate(gated)?;
        Ok((gate, self.head_norm(affine.then_some(if is_fused { "g_norm_swish_gate" } else { "g_norm" }))?))
    }

    pub fn output(&mut self) -> Result<Linear> {
        self.linear("o_proj", [self.d_model, self.layout.output_width()])
    }
}

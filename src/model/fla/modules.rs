//! What fla's attention layers have in common, under the names that they share.

use linattn_kernels::StateShape;

use super::Fields;
use crate::{
    Error, Linear, Norm, Result,
    attention::HeadLayout,
    model::parts::Parts,
    nn::{AttentionLayer, Branch, Mix, Operator},
};

/// The heads that `num_heads`, `expand_k` and `expand_v` give, from the defaults of the first two.
pub(super) fn expanded_heads(fields: &mut Fields, d_model: usize, heads: usize, expand_k: f64) -> Result<HeadLayout> {
    let heads = fields.size("num_heads", heads)?;
    let key_dim = fields.expanded("expand_k", expand_k, d_model, heads)? / heads;
    let value_dim = fields.expanded("expand_v", 1.0, d_model, heads)? / heads;
    Ok(HeadLayout {
        query_heads: heads,
        key_heads: heads,
        value_heads: heads,
        shape: StateShape { key_dim, value_dim },
    })
}

/// Applies `num_kv_heads`.
pub(super) fn share_keys_and_values(fields: &mut Fields, layout: HeadLayout) -> Result<HeadLayout> {
    let (heads, shared) = (layout.query_heads, fields.size("num_kv_heads", layout.query_heads)?);
    if !heads.is_multiple_of(shared) {
        return Err(Error::invalid(format!("num_heads {heads} is not a multiple of num_kv_heads {shared}")));
    }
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

/// The weights of one attention layer.
pub(super) struct Modules<'a, 'b> {
    pub parts: &'a mut Parts<'b>,
    pub prefix: String,
    pub d_model: usize,
    pub norm_eps: f32,
    pub layout: HeadLayout,
}

impl Modules<'_, '_> {
    pub fn name(&self, module: &str) -> String {
        format!("{}{module}", self.prefix)
    }

    pub fn linear(&mut self, module: &str, shape: [usize; 2]) -> Result<Linear> {
        self.parts.linear(&self.name(module), shape)
    }

    /// A projection of the layer's input.
    pub fn branch(&mut self, module: &str, outputs: usize) -> Result<Branch> {
        self.linear(module, [outputs, self.d_model]).map(Branch::from)
    }

    /// Each with a convolution if there are `taps`, and with no activation yet.
    pub fn qkv(&mut self, taps: Option<usize>) -> Result<[Branch; 3]> {
        let HeadLayout { query_heads, key_heads, value_heads, shape } = self.layout;
        let mut branch = |letter: &str, width| {
            let branch = self.branch(&format!("{letter}_proj"), width)?;
            let Some(taps) = taps else { return Ok(branch) };
            let convolution = self.parts.convolution(&self.name(&format!("{letter}_conv1d")), width, taps);
            convolution.map(|convolution| branch.with_mix(Mix::Convolution(convolution)))
        };
        let q = branch("q", query_heads * shape.key_dim)?;
        Ok([q, branch("k", key_heads * shape.key_dim)?, branch("v", value_heads * shape.value_dim)?])
    }

    /// With no activation yet.
    pub fn output_gate(&mut self) -> Result<Branch> {
        self.branch("g_proj", self.output_width())
    }

    /// The layer without its gates. Its heads go through an RMSNorm whose gain is in `norm`, or is 1.
    pub fn layer(&mut self, operator: Operator, qkv: [Branch; 3], norm: Option<&str>) -> Result<AttentionLayer> {
        let width = self.layout.shape.value_dim;
        let gain = norm.map_or_else(|| Ok(vec![1.0; width]), |norm| self.parts.gain(&self.name(norm), width))?;
        let head_norm = Some(Norm::rms(&gain, self.norm_eps)?);
        let o = self.linear("o_proj", [self.d_model, self.output_width()])?;
        Ok(AttentionLayer { head_norm, ..AttentionLayer::new(operator, self.layout, qkv, o) })
    }

    fn output_width(&self) -> usize {
        self.layout.output_heads() * self.layout.shape.value_dim
    }
}

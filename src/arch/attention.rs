//! What the softmax layers of all architectures share.

use super::Fields;
use crate::{
    AttentionState, Error, Result, limits,
    ops::{HeadLayout, SoftmaxAttention},
    weights::{Matrix, Weights},
};

/// Checks that there are `many` heads for each of `few`. Each comes with the name of its field.
pub(super) fn check_groups((many_name, many): (&str, usize), (few_name, few): (&str, usize)) -> Result<()> {
    if !many.is_multiple_of(few) {
        return Err(Error::invalid(format!("{many_name} {many} is not a multiple of {few_name} {few}")));
    }
    Ok(())
}

/// Checks the sizes of a recurrent layer.
pub(super) fn check_layout(layout: HeadLayout) -> Result<HeadLayout> {
    AttentionState::check_size(layout.value_heads, layout.shape.key_dim, layout.shape.value_dim)?;
    let widest = layout.query_width().max(layout.output_width());
    limits::at_most("the width of all heads together", widest as u64, limits::MAX_WIDTH as u64).map(|()| layout)
}

/// The operator with the usual scale. The numbers of heads come with the names of their fields.
pub(super) fn operator(heads: (&str, usize), kv_heads: (&str, usize), head_dim: usize) -> Result<SoftmaxAttention> {
    limits::positive("the number of heads", heads.1.min(kv_heads.1), limits::MAX_WIDTH)?;
    check_groups(heads, kv_heads)?;
    limits::positive("head_dim", head_dim, limits::MAX_WIDTH)?;
    let width = (heads.1 as u64).saturating_mul(head_dim as u64);
    limits::at_most("the width of all heads together", width, limits::MAX_WIDTH as u64)?;
    let scale = (head_dim as f64).sqrt().recip() as f32;
    Ok(SoftmaxAttention { query_heads: heads.1, kv_heads: kv_heads.1, head_dim, scale, window: None })
}

/// The operator of a config from transformers, given `num_attention_heads` and the defaults of the other two fields.
pub(super) fn read_operator(
    fields: &mut Fields,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
) -> Result<SoftmaxAttention> {
    // Biases are used where they are stored.
    fields.ignore(&["attention_bias"]);
    let kv_heads = ("num_key_value_heads", fields.size("num_key_value_heads", kv_heads)?);
    operator(("num_attention_heads", heads), kv_heads, fields.size("head_dim", head_dim)?)
}

/// The matrices of q, k and v in the module `at`, of these heights. A GGUF file may have them as one.
pub(super) fn qkv(weights: &mut Weights<'_>, at: &str, heights: [usize; 3], d_model: usize) -> Result<[Matrix; 3]> {
    let merged = format!("{at}.qkv_proj");
    if weights.has(&merged) {
        return Ok(weights.matrix(&merged, [heights.iter().sum(), d_model])?.split(heights));
    }
    let mut matrix = |letter, height| weights.matrix(&format!("{at}.{letter}_proj"), [height, d_model]);
    Ok([matrix("q", heights[0])?, matrix("k", heights[1])?, matrix("v", heights[2])?])
}

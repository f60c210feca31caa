//! What the recurrent and the softmax layers of all architectures share.

use super::{Fields, Size};
use crate::{
    AttentionState, Error, Result, limits,
    nn::{Rope, mixer::Attention},
    ops::{HeadLayout, SoftmaxAttention, Sparsity},
    weights::{Matrix, Weights},
};

/// Checks that there are `many` heads for each of `few`.
pub(super) fn check_groups(many: Size, few: Size) -> Result<()> {
    if !many.value.is_multiple_of(few.value) {
        let reason = format!("{} {} is not a multiple of {} {}", many.name, many.value, few.name, few.value);
        return Err(Error::invalid(reason));
    }
    Ok(())
}

/// For a query that sees `budget` tokens, in groups of this size.
pub(super) fn sparsity(budget: Size, group: Size, sees_tail: bool) -> Result<Sparsity> {
    check_groups(budget, group)?;
    Ok(Sparsity { group: group.value, top_groups: budget.value / group.value, sees_tail })
}

/// Checks the sizes of a recurrent layer.
pub(super) fn check_layout(layout: HeadLayout) -> Result<HeadLayout> {
    AttentionState::check_size(layout.value_heads, layout.shape.key_dim, layout.shape.value_dim)?;
    let widest = layout.query_width().max(layout.output_width());
    limits::at_most("the width of all heads together", widest as u64, limits::MAX_WIDTH as u64).map(|()| layout)
}

/// `−exp(A_log)` of the module `at`, for each head. A GGUF file has the result.
pub(super) fn decay_rates(weights: &mut Weights<'_>, at: &str, heads: usize) -> Result<Vec<f32>> {
    decay_rates_of_shape(weights, at, &[heads])
}

pub(super) fn decay_rates_of_shape(weights: &mut Weights<'_>, at: &str, shape: &[usize]) -> Result<Vec<f32>> {
    let stored = weights.tensor(&format!("{at}.A_log"), shape)?;
    Ok(if weights.is_gguf() { stored } else { stored.iter().map(|rate| -rate.exp().min(f32::MAX)).collect() })
}

/// The operator with the usual scale.
pub(super) fn operator(heads: Size, kv_heads: Size, head_dim: usize) -> Result<SoftmaxAttention> {
    limits::positive("the number of heads", heads.value.min(kv_heads.value), limits::MAX_WIDTH)?;
    check_groups(heads, kv_heads)?;
    limits::positive("head_dim", head_dim, limits::MAX_WIDTH)?;
    let width = (heads.value as u64).saturating_mul(head_dim as u64);
    limits::at_most("the width of all heads together", width, limits::MAX_WIDTH as u64)?;
    let scale = (head_dim as f64).sqrt().recip() as f32;
    Ok(SoftmaxAttention {
        query_heads: heads.value,
        kv_heads: kv_heads.value,
        head_dim,
        scale,
        window: None,
        keys_only: false,
    })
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
    let kv_heads = Size::of("num_key_value_heads", fields.size("num_key_value_heads", kv_heads)?);
    operator(Size::of("num_attention_heads", heads), kv_heads, fields.size("head_dim", head_dim)?)
}

/// [`read_operator`] with the defaults of Jamba, Bamba and Falcon-H1: 32 heads that share 8, or none for a null.
pub(super) fn read_grouped_operator(fields: &mut Fields, d_model: usize) -> Result<SoftmaxAttention> {
    let heads = fields.size("num_attention_heads", 32)?;
    let kv_heads = if fields.peek("num_key_value_heads").is_some_and(|own| own.is_null()) { heads } else { 8 };
    read_operator(fields, heads, kv_heads, d_model / heads)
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

/// Llama's layer, in the module `at`.
pub(super) fn plain(
    weights: &mut Weights<'_>,
    at: &str,
    d_model: usize,
    operator: SoftmaxAttention,
    rope: Option<&Rope>,
) -> Result<Attention> {
    let (wide, narrow) = (operator.query_width(), operator.kv_width());
    let [mut q, mut k, v] = qkv(weights, at, [wide, narrow, narrow], d_model)?;
    // A GGUF file puts the two rows of each rotary pair side by side. We have them half a head apart.
    if weights.is_gguf() && rope.is_some() {
        let (width, pairs) = (operator.head_dim, operator.head_dim / 2);
        let unpair = |rows| (0..rows).map(move |row| row / width * width + row % pairs * 2 + row % width / pairs);
        (q, k) = (q.pick(unpair(wide)), k.pick(unpair(narrow)));
    }
    Ok(Attention {
        operator,
        q_proj: weights.pack(q)?,
        k_proj: weights.pack(k)?,
        v_proj: weights.pack(v)?,
        gate_proj: None,
        qk_norms: None,
        rope: rope.cloned(),
        o_proj: weights.linear(&format!("{at}.o_proj"), [d_model, wide])?,
    })
}

//! `lfm3`: LFM2 with sliding windows in some layers, a gate for each head of attention, and norms after its branches.

use serde_json::{Map, Value, json};

use super::{
    Decoder, Fields, attention,
    decoder::{layer_count, listed_layers},
    lfm::{Lfm, LfmLayer, Sliding},
    rope::{self, Positions},
};
use crate::{Error, Result};

pub(super) fn read(fields: &mut Fields) -> Result<Decoder> {
    let n_layers = layer_count(fields, 24)?;
    let layers = listed_layers(fields, n_layers, |layer| match layer % 4 {
        2 => LfmLayer::FullAttention,
        0 if layer > 0 => LfmLayer::SlidingAttention,
        _ => LfmLayer::Conv,
    })?;
    // The tensors do not show which layers have a window.
    fields.remember("layer_types", layers.iter().map(|&layer| layer as u8));
    let heads = fields.size("num_attention_heads", 16)?;
    let softmax = attention::read_operator(fields, heads, 4, 128)?;
    let window = fields.optional_size("sliding_window", Some(256))?;
    if window.is_none() && layers.contains(&LfmLayer::SlidingAttention) {
        return Err(Error::invalid("layer_types has sliding_attention, so sliding_window must be at least 1"));
    }
    let [full, sliding] = positions(fields, &layers, softmax.head_dim)?;
    fields.prefer("rms_norm_eps", "norm_eps");
    let lfm = Lfm {
        d_model: fields.size("hidden_size", 2048)?,
        d_ff: fields.size("intermediate_size", 7680)?,
        eps: fields.eps("norm_eps", 1e-5)?,
        taps: fields.size("conv_L_cache", 7)?,
        layers,
        softmax,
        positions: full,
        sliding: window.map(|window| Sliding { window, rope: sliding.rope }),
        has_gate: fields.flag("use_attention_gate", true)?,
        has_output_norms: fields.flag("use_sandwich_norm", true)?,
        moe: None,
    };
    lfm.into_decoder(fields, 128_000, [124_894, 124_900])
}

/// Those of the full layers, and of the sliding ones. `rope_parameters` has an object for each kind that is in use.
fn positions(fields: &mut Fields, layers: &[LfmLayer], head_dim: usize) -> Result<[Positions; 2]> {
    let usual = || {
        let full = json!({"rope_theta": 1e6, "partial_rotary_factor": 0.5});
        Map::from_iter([("full_attention".into(), full), ("sliding_attention".into(), json!({"rope_theta": 1e4}))])
    };
    let mut kinds: Map<String, Value> = fields.take("rope_parameters")?.flatten().unwrap_or_else(usual);
    let (context_length, theta) =
        (fields.context_length(128_000)?, fields.take::<Option<f64>>("rope_theta")?.flatten());
    let mut read = |kind: LfmLayer, name: &'static str| {
        let mut own = match kinds.remove(name) {
            Some(Value::Object(own)) => own,
            _ if layers.contains(&kind) => return Err(Error::format(format!("rope_parameters lack an object {name}"))),
            _ => Map::new(),
        };
        let share = take_share(&mut own, kind)?;
        let mut inner = Fields::new(Map::new());
        inner.provide("rope_parameters", own);
        inner.provide("rope_theta", theta.unwrap_or(1e6));
        let mut positions = rope::read(&mut inner, head_dim, None, context_length)?;
        positions.rope.frequencies[(share * head_dim as f64) as usize / 2..].fill(0.0);
        fields.remember(name, inner.finish("lfm3")?.into_values().flatten().chain(share.to_le_bytes()));
        Ok(positions)
    };
    let both =
        [read(LfmLayer::FullAttention, "full_attention")?, read(LfmLayer::SlidingAttention, "sliding_attention")?];
    match kinds.iter().find(|(_, value)| !value.is_null()) {
        Some((name, _)) => Err(Error::format(format!("rope_parameters have {name:?}, which is no kind of attention"))),
        None => Ok(both),
    }
}

/// The share of a head's pairs that turn, under the type "proportional". They keep the frequencies of a whole head.
///
/// Liquid's own configs mean that by "default" in the full layers too, as llama.cpp has it. transformers turns them all.
fn take_share(parameters: &mut Map<String, Value>, kind: LfmLayer) -> Result<f64> {
    let rope_type = parameters.get("rope_type").or(parameters.get("type")).map_or(Some("default"), Value::as_str);
    let is_proportional = match rope_type {
        Some("proportional") => true,
        Some("default") => false,
        _ => return Ok(1.0),
    };
    if is_proportional {
        parameters.remove("type");
        parameters.insert("rope_type".into(), "linear".into());
        parameters.entry("factor").or_insert(1.into());
    }
    let share = parameters.remove("partial_rotary_factor").filter(|share| !share.is_null());
    match share.filter(|_| is_proportional || kind == LfmLayer::FullAttention).map_or(Some(1.0), |share| share.as_f64())
    {
        Some(share @ 0.0..=1.0) => Ok(share),
        _ => Err(Error::invalid("partial_rotary_factor must be a number from 0 to 1")),
    }
}

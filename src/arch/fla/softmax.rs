//! The softmax layers that the field `attn` puts among fla's recurrent ones.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    Error, Result,
    arch::{Fields, Size, attention, json::config_error, rope},
    nn::{Mixer, Rope},
    ops::SoftmaxAttention,
    weights::Weights,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Group {
    layers: Vec<usize>,
    num_heads: usize,
    num_kv_heads: Option<usize>,
    /// Biases are used where they are stored.
    #[serde(rename = "qkv_bias")]
    _qkv_bias: Option<bool>,
    window_size: Option<usize>,
    rope_theta: Option<f64>,
}

#[derive(Clone)]
pub(super) struct SoftmaxLayer {
    pub operator: SoftmaxAttention,
    rope: Rope,
}

/// The softmax layer of each block that has one.
pub(super) fn read(fields: &mut Fields, d_model: usize, n_layers: usize) -> Result<Vec<Option<SoftmaxLayer>>> {
    let groups = match fields.take("attn")? {
        None | Some(Value::Null) => Vec::new(),
        Some(Value::Array(groups)) => groups,
        Some(group) => vec![group],
    };
    let (mut layers, mut settings) = (vec![None; n_layers], Vec::new());
    for group in groups.into_iter().filter(|group| !group["layers"].as_array().is_some_and(Vec::is_empty)) {
        let group: Group = serde_path_to_error::deserialize(group).map_err(|error| config_error("attn", error))?;
        let (heads, theta) = (group.num_heads, group.rope_theta.unwrap_or(10_000.0));
        let kv_heads = group.num_kv_heads.unwrap_or(heads);
        attention::check_groups(Size::of("hidden_size", d_model), Size::of("attn.num_heads", heads))?;
        if group.window_size == Some(0) {
            return Err(Error::invalid("attn.window_size must be at least 1"));
        }
        let operator = attention::operator(
            Size::of("attn.num_heads", heads),
            Size::of("attn.num_kv_heads", kv_heads),
            d_model / heads,
        )?;
        let operator = SoftmaxAttention { window: group.window_size, ..operator };
        let layer = SoftmaxLayer { operator, rope: rope::plain(theta, operator.head_dim)? };
        for index in group.layers {
            let Some(slot @ None) = layers.get_mut(index) else {
                return Err(Error::invalid(format!("attn names layer {index} twice, or past the {n_layers} layers")));
            };
            *slot = Some(layer.clone());
            let sizes = [index, heads, kv_heads, operator.window.unwrap_or(0)].map(|size| size as u64);
            settings.extend(sizes.into_iter().chain([theta.to_bits()]).flat_map(u64::to_le_bytes));
        }
    }
    if !settings.is_empty() {
        fields.remember("attn", settings);
    }
    Ok(layers)
}

impl SoftmaxLayer {
    pub fn build(&self, weights: &mut Weights<'_>, at: &str, d_model: usize) -> Result<Mixer> {
        attention::plain(weights, at, d_model, self.operator, Some(&self.rope)).map(Mixer::from)
    }
}

//! Puts a GGUF file into the words of transformers, so that one architecture reads both a folder and its conversion.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use crate::{Error, Result, Tensors, limits, weights::gguf::Metadata};

/// llama.cpp's name for each architecture, and its `model_type`.
const ARCHITECTURES: [(&str, &str); 4] =
    [("qwen35", "qwen3_5"), ("qwen35moe", "qwen3_5_moe"), ("qwen3next", "qwen3_next"), ("llama", "llama")];

/// Within a block: the name in transformers, and in GGUF. `in_proj_qkv_z`, `in_proj_b_a` and `qkv_proj` are our names
/// for matrices that only GGUF files have.
const BLOCK_TENSORS: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_qkv_z", "attn_qkv_gate"),
    ("linear_attn.in_proj_qkvz", "ssm_in"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b_a", "ssm_beta_alpha"),
    ("linear_attn.in_proj_ba", "ssm_ba"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps.weight"),
    ("mlp.experts.up_proj", "ffn_up_exps.weight"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    ("mlp.experts.down_proj", "ffn_down_exps.weight"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
];

const OUTER_TENSORS: &[(&str, &str)] =
    &[("model.embed_tokens", "token_embd"), ("model.norm", "output_norm"), ("lm_head", "output")];

/// What a GGUF file calls the tensor that transformers calls `name`.
pub(super) fn tensor_name(name: &str) -> String {
    let translate = |table: &[(&str, &str)], name: &str| {
        let module = name.strip_suffix(".weight").or(name.strip_suffix(".bias")).unwrap_or(name);
        let found = table.iter().find(|&&(ours, _)| ours == module);
        found.map_or(name.into(), |(_, theirs)| format!("{theirs}{}", &name[module.len()..]))
    };
    match name.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
        Some((block, rest)) => format!("blk.{block}.{}", translate(BLOCK_TENSORS, rest)),
        None => translate(OUTER_TENSORS, name),
    }
}

/// Whether a tensor belongs to a draft block, which follows the model's own `blocks`.
pub(super) fn is_past_block(name: &str, blocks: usize) -> bool {
    let block = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
    block.is_some_and(|block| block >= blocks)
}

/// The `model_type` and the fields that a `config.json` would have.
pub(super) fn config(metadata: &Metadata, tensors: &Tensors) -> Result<(&'static str, Map<String, Value>)> {
    let found: String = metadata.require("general.architecture")?;
    let Some(&(architecture, model_type)) = ARCHITECTURES.iter().find(|(known, _)| *known == found) else {
        let known = ARCHITECTURES.map(|(known, _)| known).join(", ");
        return Err(Error::format(format!("the architecture {found:?} is not supported; these are: {known}")));
    };
    let mut keys = Keys { metadata, architecture, read: BTreeSet::new(), fields: Map::new() };
    let blocks = keys.decoder(tensors)?;
    if architecture != "llama" {
        keys.qwen(blocks)?;
    }
    keys.finish().map(|fields| (model_type, fields))
}

/// The keys under an architecture's name, and the fields that they have become.
struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
    read: BTreeSet<String>,
    fields: Map<String, Value>,
}

impl Keys<'_> {
    /// The whole name of a key, which now counts as read.
    fn key(&mut self, name: &str) -> String {
        let key = format!("{}.{name}", self.architecture);
        self.read.insert(key.clone());
        key
    }

    fn number(&mut self, name: &str) -> Result<Option<f64>> {
        self.metadata.get(&self.key(name))
    }

    /// A size, which a file may also list for each block, with 0 for those that it does not apply to.
    fn size(&mut self, name: &str) -> Result<Option<usize>> {
        let key = self.key(name);
        if self.metadata.array_len(&key).is_none() {
            return self.metadata.get(&key);
        }
        let sizes: BTreeSet<_> =
            self.metadata.require::<Vec<usize>>(&key)?.into_iter().filter(|&size| size > 0).collect();
        if sizes.len() > 1 {
            return Err(Error::format(format!("{key} differs from block to block, which is not supported")));
        }
        Ok(sizes.first().copied())
    }

    /// Copies a size that must be there and be positive.
    fn copy(&mut self, name: &str, field: &str) -> Result<usize> {
        let size = self.size(name)?.filter(|&size| size > 0);
        let size = size.ok_or_else(|| Error::format(format!("the key {} is missing or 0", self.key(name))))?;
        self.set(field, size);
        Ok(size)
    }

    fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.fields.insert(field.into(), value.into());
    }

    /// What all architectures have. Returns the number of blocks, without the draft ones.
    fn decoder(&mut self, tensors: &Tensors) -> Result<usize> {
        let stored = self.copy("block_count", "num_hidden_layers")?;
        let blocks = stored.saturating_sub(self.size("nextn_predict_layers")?.unwrap_or(0));
        limits::positive("the number of blocks", blocks, limits::MAX_LAYERS)?;
        if let Some(name) = tensors.names().find(|name| is_past_block(name, stored)) {
            return Err(Error::format(format!("block_count is {stored}, but there is a tensor {name:?}")));
        }
        self.set("num_hidden_layers", blocks);

        self.key("vocab_size");
        self.set("vocab_size", tensors.shape("token_embd.weight").and_then(<[usize]>::first).copied());
        self.set("tie_word_embeddings", tensors.shape("output.weight").is_none());
        for (key, field) in
            [("tokenizer.ggml.bos_token_id", "bos_token_id"), ("tokenizer.ggml.eos_token_id", "eos_token_id")]
        {
            self.set(field, self.metadata.get::<u32>(key)?);
        }
        self.copy("context_length", "max_position_embeddings")?;
        let eps: f64 = self.metadata.require(&self.key("attention.layer_norm_rms_epsilon"))?;
        self.set("rms_norm_eps", eps);
        let d_ff = self.size("feed_forward_length")?.filter(|&size| size > 0);
        self.set("intermediate_size", d_ff);

        let d_model = self.copy("embedding_length", "hidden_size")?;
        let heads = self.copy("attention.head_count", "num_attention_heads")?;
        let kv_heads = self.size("attention.head_count_kv")?.unwrap_or(heads);
        let head_dim = self.size("attention.key_length")?.unwrap_or(d_model / heads);
        if self.size("attention.value_length")?.is_some_and(|width| width != head_dim) {
            return Err(Error::format("attention.value_length differs from key_length, which is not supported"));
        }
        self.set("num_key_value_heads", kv_heads);
        self.set("head_dim", head_dim);
        self.rope(head_dim).map(|()| blocks)
    }

    fn rope(&mut self, head_dim: usize) -> Result<()> {
        let width = self.size("rope.dimension_count")?.unwrap_or(head_dim);
        // The half keeps the share from rounding down when it is multiplied again.
        let share = if width == head_dim { 1.0 } else { (width as f64 + 0.5) / head_dim as f64 };
        let factor =
            self.number("rope.scaling.factor")?.or(self.number("rope.scale_linear")?).filter(|&factor| factor != 0.0);
        let rope_type = match self.metadata.get::<String>(&self.key("rope.scaling.type"))?.as_deref() {
            None if factor.is_some() => "linear".into(),
            None | Some("none") => "default".into(),
            Some(other) => String::from(other),
        };
        let parameters = json!({
            "rope_type": rope_type,
            "rope_theta": self.number("rope.freq_base")?,
            "partial_rotary_factor": share,
            "factor": factor.unwrap_or(1.0),
            "original_max_position_embeddings": self.size("rope.scaling.original_context_length")?,
            "attention_factor": self.number("rope.scaling.yarn_attn_factor")?,
            "beta_fast": self.number("rope.scaling.yarn_beta_fast")?,
            "beta_slow": self.number("rope.scaling.yarn_beta_slow")?,
        });
        self.set("rope_parameters", parameters);
        // The sections matter only to images.
        self.key("rope.dimension_sections");
        self.key("rope.scaling.finetuned");
        Ok(())
    }

    fn qwen(&mut self, blocks: usize) -> Result<()> {
        self.copy("ssm.conv_kernel", "linear_conv_kernel_dim")?;
        self.copy("ssm.state_size", "linear_key_head_dim")?;
        self.copy("ssm.group_count", "linear_num_key_heads")?;
        let heads = self.copy("ssm.time_step_rank", "linear_num_value_heads")?;
        let width = self.copy("ssm.inner_size", "linear_value_head_dim")?;
        self.set("linear_value_head_dim", width / heads);

        let interval = self.size("full_attention_interval")?;
        self.set("full_attention_interval", interval);
        if let Some(recurrent) = self.metadata.get::<Vec<usize>>(&self.key("attention.recurrent_layers"))? {
            let name = |&flag: &usize| if flag == 0 { "full_attention" } else { "linear_attention" };
            self.set("layer_types", recurrent.iter().take(blocks).map(name).collect::<Vec<_>>());
        }
        if self.architecture != "qwen35" {
            self.copy("expert_count", "num_experts")?;
            self.copy("expert_used_count", "num_experts_per_tok")?;
            self.copy("expert_feed_forward_length", "moe_intermediate_size")?;
            self.copy("expert_shared_feed_forward_length", "shared_expert_intermediate_size")?;
        }
        Ok(())
    }

    /// Refuses any of the architecture's keys that is left and is switched on.
    fn finish(self) -> Result<Map<String, Value>> {
        let Self { metadata, architecture, read, fields } = self;
        let is_harmless = |key: &str| match key.ends_with(".attention.causal") {
            true => matches!(metadata.get(key), Ok(Some(true))),
            false => matches!(metadata.get(key), Ok(Some(0usize))) || matches!(metadata.get(key), Ok(Some(false))),
        };
        let is_ours = |key: &str| key.split('.').next() == Some(architecture);
        match metadata.keys().find(|&key| is_ours(key) && !read.contains(key) && !is_harmless(key)) {
            Some(key) => Err(Error::format(format!("the key {key:?} is not supported, and may change the result"))),
            None => Ok(fields),
        }
    }
}

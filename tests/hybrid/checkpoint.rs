//! Small seeded checkpoints, with the tensors that transformers or fla would save.

use std::path::Path;

use linattn::{LanguageModel, Loader, Result};
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::common::{
    Random,
    files::{Named, named, write_model},
};

pub const MODEL_TYPES: [&str; 5] = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "llama", "gla"];
pub const VOCAB: usize = 37;
pub const WIDTH: usize = 32;
pub const D_FF: usize = 32;
pub const EXPERTS: usize = 5;
/// Of softmax layers.
pub const HEADS: usize = 4;
pub const KV_HEADS: usize = 2;
pub const HEAD_DIM: usize = 8;
/// Of Gated DeltaNet layers.
pub const KEY_HEADS: usize = 2;
pub const VALUE_HEADS: usize = 4;
pub const LINEAR_DIM: usize = 8;
pub const KEYS: usize = KEY_HEADS * LINEAR_DIM;
pub const VALUES: usize = VALUE_HEADS * LINEAR_DIM;

pub fn ids(seed: u64, len: usize) -> Vec<u32> {
    let mut random = Random::new(seed);
    (0..len).map(|_| random.between(0, VOCAB - 1) as u32).collect()
}

/// Two layers, of which the second has softmax attention. For `gla` it has a window of 20 tokens.
#[derive(Clone)]
pub struct Checkpoint {
    pub config: Value,
    pub tensors: Vec<Named>,
}

impl Checkpoint {
    pub fn new(model_type: &str) -> Self {
        let mut new = Self::empty(model_type);
        new.add("model.norm.weight", &[WIDTH]);
        if model_type == "gla" { new.fla() } else { new.transformers(model_type) }
    }

    /// It has only a head.
    pub fn empty(model_type: &str) -> Self {
        let config = json!({"model_type": model_type, "vocab_size": VOCAB, "hidden_size": WIDTH,
            "intermediate_size": D_FF, "num_hidden_layers": 2, "max_position_embeddings": 400});
        let mut new = Self { config, tensors: Vec::new() };
        new.add("lm_head.weight", &[VOCAB, WIDTH]);
        new
    }

    pub fn with(mut self, fields: Value) -> Self {
        fields.as_object().unwrap().iter().for_each(|(name, value)| self.config[name] = value.clone());
        self
    }

    pub fn add(&mut self, name: &str, shape: &[usize]) {
        self.tensors.push(named(name, shape));
    }

    pub fn matrices(&mut self, at: &str, shapes: &[(&str, usize, usize)]) {
        shapes.iter().for_each(|&(name, outputs, inputs)| self.add(&format!("{at}.{name}.weight"), &[outputs, inputs]));
    }

    pub fn mlp(&mut self, at: &str) {
        self.matrices(at, &[("gate_proj", D_FF, WIDTH), ("up_proj", D_FF, WIDTH), ("down_proj", WIDTH, D_FF)]);
    }

    pub fn attention(&mut self, at: &str, gates: usize) {
        let (wide, narrow) = (HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM);
        self.matrices(at, &[("q_proj", (1 + gates) * wide, WIDTH), ("o_proj", WIDTH, wide)]);
        self.matrices(at, &[("k_proj", narrow, WIDTH), ("v_proj", narrow, WIDTH)]);
    }

    fn fla(mut self) -> Self {
        self.add("model.embeddings.weight", &[VOCAB, WIDTH]);
        for layer in ["model.layers.0", "model.layers.1"] {
            self.mlp(&format!("{layer}.mlp"));
            ["attn", "mlp"].iter().for_each(|name| self.add(&format!("{layer}.{name}_norm.weight"), &[WIDTH]));
        }
        self.matrices("model.layers.0.attn", &[("q_proj", 16, WIDTH), ("k_proj", 16, WIDTH), ("gk_proj.0", 16, WIDTH)]);
        self.matrices("model.layers.0.attn", &["v_proj", "g_proj", "o_proj"].map(|name| (name, WIDTH, WIDTH)));
        self.add("model.layers.0.attn.gk_proj.1.weight", &[16, 16]);
        self.add("model.layers.0.attn.g_norm_swish_gate.weight", &[16]);
        self.attention("model.layers.1.attn", 0);
        self.add("model.layers.1.attn.k_proj.bias", &[KV_HEADS * HEAD_DIM]);
        let attn = json!({"layers": [1], "num_heads": HEADS, "num_kv_heads": KV_HEADS, "window_size": 20});
        self.with(json!({"num_heads": 2, "attn": attn}))
    }

    fn transformers(mut self, model_type: &str) -> Self {
        let (is_qwen, is_sparse) = (model_type != "llama", ["qwen3_5_moe_text", "qwen3_next"].contains(&model_type));
        self.add("model.embed_tokens.weight", &[VOCAB, WIDTH]);
        for (index, layer) in ["model.layers.0", "model.layers.1"].into_iter().enumerate() {
            ["input", "post_attention"]
                .iter()
                .for_each(|name| self.add(&format!("{layer}.{name}_layernorm.weight"), &[WIDTH]));
            if is_qwen && index == 0 {
                self.gated_delta_net(&format!("{layer}.linear_attn"), model_type == "qwen3_next");
            } else {
                self.attention(&format!("{layer}.self_attn"), is_qwen.into());
            }
            if is_sparse {
                (0..EXPERTS).for_each(|expert| self.mlp(&format!("{layer}.mlp.experts.{expert}")));
                self.matrices(&format!("{layer}.mlp"), &[("gate", EXPERTS, WIDTH), ("shared_expert_gate", 1, WIDTH)]);
            }
            self.mlp(&format!("{layer}.mlp{}", if is_sparse { ".shared_expert" } else { "" }));
        }
        self = self.with(json!({"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM}));
        if is_qwen {
            ["q", "k"]
                .iter()
                .for_each(|name| self.add(&format!("model.layers.1.self_attn.{name}_norm.weight"), &[HEAD_DIM]));
            self = self.with(json!({"full_attention_interval": 2, "partial_rotary_factor": 0.5,
                "linear_num_key_heads": KEY_HEADS, "linear_num_value_heads": VALUE_HEADS,
                "linear_key_head_dim": LINEAR_DIM, "linear_value_head_dim": LINEAR_DIM}));
        }
        if is_sparse {
            self = self.with(json!({"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": D_FF,
                "shared_expert_intermediate_size": D_FF}));
        }
        self
    }

    fn gated_delta_net(&mut self, at: &str, interleaved: bool) {
        if interleaved {
            self.matrices(at, &[("in_proj_qkvz", 2 * (KEYS + VALUES), WIDTH), ("in_proj_ba", 2 * VALUE_HEADS, WIDTH)]);
        } else {
            self.matrices(at, &[("in_proj_qkv", 2 * KEYS + VALUES, WIDTH), ("in_proj_z", VALUES, WIDTH)]);
            self.matrices(at, &[("in_proj_b", VALUE_HEADS, WIDTH), ("in_proj_a", VALUE_HEADS, WIDTH)]);
        }
        self.matrices(at, &[("out_proj", WIDTH, VALUES)]);
        self.add(&format!("{at}.conv1d.weight"), &[2 * KEYS + VALUES, 1, 4]);
        self.add(&format!("{at}.norm.weight"), &[LINEAR_DIM]);
        ["dt_bias", "A_log"].iter().for_each(|name| self.add(&format!("{at}.{name}"), &[VALUE_HEADS]));
    }

    pub fn write(&self, folder: &Path) {
        write_model(folder, &self.config.to_string(), &self.tensors, Dtype::BF16);
    }

    pub fn load_with(&self, loader: Loader) -> Result<LanguageModel> {
        let folder = tempdir().unwrap();
        self.write(folder.path());
        loader.load_language_model(&folder)
    }

    pub fn load(&self) -> Result<LanguageModel> {
        self.load_with(Loader::new())
    }
}

/// One model of each of [`MODEL_TYPES`].
pub fn models() -> [LanguageModel; 5] {
    MODEL_TYPES.map(|model_type| Checkpoint::new(model_type).load().unwrap())
}

/// One model of each architecture.
pub fn all_models() -> impl Iterator<Item = LanguageModel> {
    models().into_iter().chain(crate::family::family())
}

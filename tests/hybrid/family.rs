//! Small seeded checkpoints of Mamba-2 and its hybrids, OLMo Hybrid, and fla's newer types.

use linattn::LanguageModel;
use serde_json::{Value, json};

use crate::{checkpoint::*, latent::LATENT, wider::WIDER};

/// Granite and Nemotron-H come with and without experts.
pub const FAMILY: [&str; 9] =
    ["mamba2", "granite", "granite-moe", "nemotron", "nemotron-moe", "olmo_hybrid", "kda", "retnet", "rwkv7"];

/// Heads, their width, groups and the state's size.
pub const MAMBA: [usize; 4] = [6, 8, 2, 24];

/// With the types in `wider.rs` and `latent.rs`.
pub fn family_names() -> impl Iterator<Item = &'static str> {
    FAMILY.into_iter().chain(WIDER).chain(LATENT)
}

pub fn family() -> impl Iterator<Item = LanguageModel> {
    family_names().map(|name| member(name).load().unwrap())
}

pub fn member(name: &str) -> Checkpoint {
    let (new, has_experts) = (Checkpoint::empty(name), name.ends_with("-moe"));
    match name.trim_end_matches("-moe") {
        "mamba2" => new.mamba2(),
        "granite" => new.granite(has_experts),
        "nemotron" => new.nemotron(has_experts),
        "olmo_hybrid" => new.olmo(),
        "kda" => new.kda(),
        "retnet" => new.retnet(),
        "rwkv7" => new.rwkv7(),
        _ if LATENT.contains(&name) => new.latent(name),
        _ => new.wider(name),
    }
}

pub fn attention_fields() -> Value {
    json!({"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM})
}

impl Checkpoint {
    pub fn norms(&mut self, at: &str, names: &[&str]) {
        names.iter().for_each(|name| self.add(&format!("{at}.{name}.weight"), &[WIDTH]));
    }

    /// `fields` are what the config calls the sizes.
    pub fn mamba_layer(&mut self, at: &str, fields: [&str; 4]) {
        let [heads, head_dim, groups, state] = MAMBA;
        let (inner, channels) = (heads * head_dim, heads * head_dim + 2 * groups * state);
        self.matrices(at, &[("in_proj", inner + channels + heads, WIDTH), ("out_proj", WIDTH, inner)]);
        self.add(&format!("{at}.conv1d.weight"), &[channels, 1, 4]);
        self.add(&format!("{at}.conv1d.bias"), &[channels]);
        self.add(&format!("{at}.norm.weight"), &[inner]);
        ["dt_bias", "A_log", "D"].iter().for_each(|name| self.add(&format!("{at}.{name}"), &[heads]));
        fields.into_iter().zip(MAMBA).for_each(|(field, size)| self.config[field] = size.into());
    }

    pub fn backbone(&mut self, layers: usize) {
        self.add("backbone.embeddings.weight", &[VOCAB, WIDTH]);
        self.norms("backbone", &["norm_f"]);
        (0..layers).for_each(|layer| self.norms(&format!("backbone.layers.{layer}"), &["norm"]));
    }

    fn mamba2(mut self) -> Self {
        self.backbone(2);
        for at in ["backbone.layers.0.mixer", "backbone.layers.1.mixer"] {
            self.mamba_layer(at, ["num_heads", "head_dim", "n_groups", "state_size"]);
        }
        self
    }

    fn granite(mut self, has_experts: bool) -> Self {
        self.add("model.embed_tokens.weight", &[VOCAB, WIDTH]);
        self.norms("model", &["norm"]);
        self.mamba_layer("model.layers.0.mamba", ["mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state"]);
        self.attention("model.layers.1.self_attn", 0);
        for at in ["model.layers.0", "model.layers.1"] {
            self.norms(at, &["input_layernorm", "post_attention_layernorm"]);
            self.matrices(
                at,
                &[("shared_mlp.input_linear", 2 * D_FF, WIDTH), ("shared_mlp.output_linear", WIDTH, D_FF)],
            );
            if has_experts {
                self.add(&format!("{at}.block_sparse_moe.input_linear.weight"), &[EXPERTS, 2 * D_FF, WIDTH]);
                self.add(&format!("{at}.block_sparse_moe.output_linear.weight"), &[EXPERTS, WIDTH, D_FF]);
                self.matrices(at, &[("block_sparse_moe.router.layer", EXPERTS, WIDTH)]);
            }
        }
        self.with(attention_fields()).with(
            json!({"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"],
            "num_local_experts": if has_experts { EXPERTS } else { 0 }, "shared_intermediate_size": D_FF,
            "position_embedding_type": if has_experts { "nope" } else { "rope" }, "attention_multiplier": 0.5,
            "embedding_multiplier": 3, "residual_multiplier": 0.25, "logits_scaling": 2}),
        )
    }

    fn nemotron(mut self, has_experts: bool) -> Self {
        self.backbone(4);
        self.attention("backbone.layers.0.mixer", 0);
        self.mamba_layer(
            "backbone.layers.1.mixer",
            ["mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size"],
        );
        let mlp = |width| [("up_proj", D_FF, width), ("down_proj", width, D_FF)];
        for at in ["backbone.layers.2.mixer", "backbone.layers.3.mixer"] {
            if has_experts {
                (0..6).for_each(|expert| self.matrices(&format!("{at}.experts.{expert}"), &mlp(16)));
                self.matrices(
                    at,
                    &[("gate", 6, WIDTH), ("fc1_latent_proj", 16, WIDTH), ("fc2_latent_proj", WIDTH, 16)],
                );
                self.add(&format!("{at}.gate.e_score_correction_bias"), &[6]);
            }
            self.matrices(&format!("{at}{}", if has_experts { ".shared_experts" } else { "" }), &mlp(WIDTH));
        }
        self.with(attention_fields()).with(json!({"model_type": "nemotron_h",
            "hybrid_override_pattern": if has_experts { "*MEE" } else { "*M--" }, "n_routed_experts": 6, "n_group": 3,
            "topk_group": 2, "moe_intermediate_size": D_FF, "moe_shared_expert_intermediate_size": D_FF,
            "moe_latent_size": 16, "routed_scaling_factor": 1.5}))
    }

    fn olmo(mut self) -> Self {
        self.add("model.embed_tokens.weight", &[VOCAB, WIDTH]);
        self.norms("model", &["norm", "layers.0.attention_layer_norm", "layers.0.feedforward_layer_norm"]);
        self.norms("model.layers.1", &["post_attention_layernorm", "post_feedforward_layernorm", "self_attn.q_norm"]);
        self.add("model.layers.1.self_attn.k_norm.weight", &[KV_HEADS * HEAD_DIM]);
        self.attention("model.layers.1.self_attn", 0);
        ["model.layers.0.mlp", "model.layers.1.mlp"].iter().for_each(|at| self.mlp(at));
        self.delta_rule("model.layers.0.linear_attn", VALUE_HEADS);
        self.matrices("model.layers.0.linear_attn", &[("a_proj", VALUE_HEADS, WIDTH), ("g_proj", VALUES, WIDTH)]);
        self.with(attention_fields()).with(json!({"linear_num_key_heads": KEY_HEADS,
            "linear_num_value_heads": VALUE_HEADS, "linear_key_head_dim": LINEAR_DIM, "linear_value_head_dim": LINEAR_DIM}))
    }

    /// What the layers of OLMo and of Kimi have in common.
    fn delta_rule(&mut self, at: &str, decays: usize) {
        for (letter, width) in [("q", KEYS), ("k", KEYS), ("v", VALUES)] {
            self.add(&format!("{at}.{letter}_proj.weight"), &[width, WIDTH]);
            self.add(&format!("{at}.{letter}_conv1d.weight"), &[width, 1, 4]);
        }
        self.matrices(at, &[("b_proj", VALUE_HEADS, WIDTH), ("o_proj", WIDTH, VALUES)]);
        self.add(&format!("{at}.o_norm.weight"), &[LINEAR_DIM]);
        self.add(&format!("{at}.A_log"), &[VALUE_HEADS]);
        self.add(&format!("{at}.dt_bias"), &[decays]);
    }

    /// Adds all but the recurrent layers, and returns their modules.
    fn fla_blocks(&mut self) -> [&'static str; 2] {
        self.add("model.embeddings.weight", &[VOCAB, WIDTH]);
        self.norms("model", &["norm"]);
        for at in ["model.layers.0", "model.layers.1"] {
            self.norms(at, &["attn_norm", "mlp_norm"]);
            self.mlp(&format!("{at}.mlp"));
        }
        ["model.layers.0.attn", "model.layers.1.attn"]
    }

    fn kda(mut self) -> Self {
        for at in self.fla_blocks() {
            self.delta_rule(at, VALUES);
            self.matrices(at, &["f_proj.0", "g_proj.0"].map(|name| (name, LINEAR_DIM, WIDTH)));
            self.matrices(at, &["f_proj.1", "g_proj.1"].map(|name| (name, VALUES, LINEAR_DIM)));
        }
        self.with(
            json!({"num_heads": KEY_HEADS, "num_v_heads": VALUE_HEADS, "head_dim": LINEAR_DIM, "lower_bound": -3}),
        )
    }

    fn retnet(mut self) -> Self {
        for at in self.fla_blocks() {
            self.matrices(at, &[("q_proj", WIDTH, WIDTH), ("k_proj", WIDTH / 2, WIDTH), ("v_proj", WIDTH, WIDTH)]);
            self.matrices(at, &[("g_proj", 2 * WIDTH, WIDTH), ("o_proj", WIDTH, 2 * WIDTH)]);
            self.add(&format!("{at}.g_norm.weight"), &[WIDTH / 2]);
        }
        self.with(json!({"num_heads": 4, "num_kv_heads": 2, "feature_map": "silu"}))
    }

    /// Its first layer has the names of fla's early releases.
    fn rwkv7(mut self) -> Self {
        self.add("model.embeddings.weight", &[VOCAB, WIDTH]);
        self.norms("model", &["norm", "layers.0.pre_norm"]);
        self.add("model.layers.0.attn.x_x", &[6, WIDTH]);
        "rwkvag".chars().for_each(|name| self.add(&format!("model.layers.1.attn.x_{name}"), &[1, 1, WIDTH]));
        for (at, low_rank) in [("model.layers.0", "wag"), ("model.layers.1", "wagv")] {
            self.norms(at, &["attn_norm", "ffn_norm", "attn.g_norm"]);
            let vectors = ["attn.g_norm.bias", "attn.k_k", "attn.k_a", "attn.w_lora.lora.2.bias", "ffn.x_k"];
            vectors.iter().for_each(|name| self.add(&format!("{at}.{name}"), &[WIDTH]));
            self.add(&format!("{at}.attn.r_k"), &[2, WIDTH / 2]);
            self.matrices(
                &format!("{at}.attn"),
                &["r_proj", "k_proj", "v_proj", "o_proj"].map(|name| (name, WIDTH, WIDTH)),
            );
            self.matrices(at, &[("ffn.key", D_FF, WIDTH), ("ffn.value", WIDTH, D_FF)]);
            for name in low_rank.chars() {
                self.matrices(&format!("{at}.attn.{name}_lora.lora"), &[("0", 16, WIDTH), ("2", WIDTH, 16)]);
            }
        }
        self.with(
            json!({"head_dim": WIDTH / 2, "decay_low_rank_dim": 16, "a_low_rank_dim": 16, "gate_low_rank_dim": 16}),
        )
    }
}

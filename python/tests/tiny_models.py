"""A tiny random model of each type in transformers that has a gated delta, KDA or Mamba-2 layer."""

import dataclasses

import torch
import transformers

# Each config takes those that it has a field for. Where they can, keys and values differ in width and share heads.
SIZES = {
    "vocab_size": 100,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24}
SIZES |= {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
SIZES |= {"index_head_dim": 16, "index_n_heads": 2, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 24}
SIZES |= {"indexer_budget": 256, "indexer_compress_ratio": 4, "hc_lowrank": 8, "hc_sinkhorn_iters": 2}
SIZES |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4)
SIZES |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 16)
SIZES |= {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
SIZES |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
}
SIZES |= {"linear_num_heads": 2, "linear_head_dim": 24}
SIZES |= dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads"], 4)
SIZES |= dict.fromkeys(["mamba_n_groups", "mamba_ngroups", "n_groups"], 2)
SIZES |= dict.fromkeys(["mamba_d_state", "ssm_state_size", "state_size", "mamba_chunk_size", "chunk_size"], 16)
SIZES |= {"mamba_head_dim": 24, "mamba_d_ssm": 96}

#: For each model type, what differs from `SIZES`. Each has two recurrent layers.
MODEL_TYPES = {
    "bailing_hybrid": {},
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"num_hidden_layers": 2},
    "glm5_next_text": {"qk_rope_head_dim": 0, "head_dim": 0},
    "granitemoehybrid": {},
    "kimi_linear": {},
    "lara_mini": {},
    "mamba2": {"num_hidden_layers": 2, "time_step_limit": (0.01, 0.05)},
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention", "linear_attention"]},
    "olmo_hybrid": {},
    "qwen3_5_moe_text": {},
    "qwen3_5_text": {},
    "qwen3_next": {},
    "qwen4_exp_text": {},
    "qwen4_moe_text": {},
    "qwen4_text": {},
    "zamba2": {"num_hidden_layers": 2, "layers_block_type": ["linear_attention", "hybrid"]},
}


def tiny_model(model_type, auto=transformers.AutoModelForCausalLM):
    config_type = transformers.CONFIG_MAPPING[model_type]
    sizes = {field.name: SIZES[field.name] for field in dataclasses.fields(config_type) if field.name in SIZES}
    model = auto.from_config(config_type(**sizes | MODEL_TYPES[model_type]))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # As initialised, a state fades within a token or two, and a wrong one would go unnoticed.
            if name.endswith("A_log"):
                weight.uniform_(-5, -2)
            elif name.endswith(".D"):
                weight.uniform_(-0.1, 0.1)
    return model.eval()

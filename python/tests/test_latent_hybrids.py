"""Tiny random models with latent or sparse attention, saved by transformers, give its logits."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from support import assert_close

import linattn

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "max_position_embeddings": 200}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "moe_intermediate_size": 12, "num_experts_per_tok": 2}
SMALL |= {"initializer_range": 0.2, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
SMALL |= {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 20, "qk_rope_head_dim": 6, "qk_nope_head_dim": 10, "v_head_dim": 14, "intermediate_size": 40}
LATENT |= {"num_local_experts": 8, "mlp_layer_types": ["sparse", "dense", "sparse"]}
KIMI = LATENT | {"linear_num_heads": 3, "linear_head_dim": 12, "linear_conv_kernel_dim": 3}
LING = LATENT | {"head_dim": 12, "n_group": 4, "topk_group": 2}
LIMITS = {"expert_swiglu_limit_list": [0.3, 1, 0], "share_expert_swiglu_limit_list": [0, 1, 0.5]}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 50}
# Equal scores may be chosen in any order, and an indexer's are often 0 with few heads or a padding token.
GLM = KIMI | {"qk_rope_head_dim": 0, "q_lora_rank": 18, "index_n_heads": 24, "index_head_dim": 10, "swiglu_limit": 0.7}
GLM |= {"index_topk": 20, "index_kpool": 5}
QWEN = {"num_key_value_heads": 2, "head_dim": 12, "num_experts": 6, "shared_expert_intermediate_size": 20}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 12, "linear_value_head_dim": 20}
QWEN |= {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 14, "indexer_budget": 18}
QWEN |= {"indexer_compress_ratio": 3, "hc_lowrank": 6}
NGRAMS = {"layer_types": ["linear_attention", "linear_attention", "full_attention"], "ple_layer_ids": [1, 2]}
NGRAMS |= {"ngram_size": 4, "heads_per_ngram": 2, "ple_embed_dim": 30, "ple_conv_kernel_size": 3}
NGRAMS |= {"ngram_vocab_size_base": 30, "split_ngram_parts": 3, "eos_token_id": [7, 2]}

MODELS = [
    ("kimi_linear", KIMI),
    ("kimi_linear", KIMI | {"q_lora_rank": 18, "attention_bias": True, "n_shared_experts": 2, "rms_norm_eps": 0.01}),
    ("kimi_linear", KIMI | {"n_shared_experts": 0, "norm_topk_prob": False, "n_group": 2}),
    ("bailing_hybrid", LING | LIMITS | {"kda_lower_bound": -2.0}),
    ("bailing_hybrid", LING | {"q_lora_rank": 18, "kda_safe_gate": False, "layer_types": None, "layer_group_size": 2}),
    ("bailing_hybrid", LING | {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("glm5_next", GLM | {"indexer_types": ["full", "full", "shared"], "hc_mult": 3, "hc_sinkhorn_iters": 2}),
    ("glm5_next", GLM | {"index_kpool": 1, "linear_lower_bound": None, "hc_eps": 0.01, "rms_norm_eps": 0.01}),
    ("qwen4_exp_text", QWEN | {"hc_count": 2, "norm_topk_prob": False, "rope_parameters": YARN}),
    ("qwen4_exp_text", QWEN | NGRAMS | {"output_gate_type": "sigmoid", "partial_rotary_factor": 0.5}),
]
IDS = np.random.default_rng(0).integers(50, size=(2, 150))


def new_model(model_type, fields):
    if model_type != "glm5_next":
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **fields))
    # It has a head only together with its vision model.
    vision = {"depth": 1, "num_heads": 1, "patch_size": 2, "out_hidden_size": fields["hidden_size"]}
    vision |= dict.fromkeys(["hidden_size", "intermediate_size", "projection_intermediate_size"], 8)
    config = transformers.AutoConfig.for_model(model_type, text_config=fields, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize(("model_type", "fields"), MODELS)
def test_logits_match_whole_and_from_a_pickled_state(tmp_path, model_type, fields, as_published):
    torch.manual_seed(0)
    model = new_model(model_type, copy.deepcopy(SMALL | fields)).eval().requires_grad_(False)
    for name, values in model.state_dict().items():
        # Many start as constants, which would hide a mistake in them.
        if values.is_floating_point() and (values.ndim == 1 or name.endswith(("_ape", "_gate", "ple.conv1d.weight"))):
            values += torch.randn_like(values) / 4
    model.save_pretrained(tmp_path, save_original_format=as_published)
    expected = model(torch.from_numpy(IDS), use_cache=False).logits
    lm = linattn.load(tmp_path)
    assert_close(lm.forward(IDS), expected, 5e-5)

    _, state = lm.advance(IDS[0, :-1], lm.new_state(), output="last_logits")
    logits, _ = lm.step(IDS[0, -1], pickle.loads(pickle.dumps(state)))
    assert_close(logits, expected[0, -1], 5e-5)

"""Tiny random models, saved by transformers, give its logits."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from support import assert_close

import linattn

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "max_position_embeddings": 200}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24, "initializer_range": 0.2}
DENSE = {"intermediate_size": 40}
QWEN = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 6}
QWEN |= {"linear_key_head_dim": 12, "linear_value_head_dim": 20, "linear_conv_kernel_dim": 3}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
EXPERTS |= {"shared_expert_intermediate_size": 20}
STRETCH = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 50}
LLAMA3 = STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = STRETCH | {"rope_type": "yarn"}
MAMBA = {"num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 20, "conv_kernel": 3, "chunk_size": 32}
MAMBA |= {"num_attention_heads": None, "num_key_value_heads": None}
GRANITE = DENSE | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 24, "num_local_experts": 0}
GRANITE |= {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 20, "mamba_chunk_size": 32, "logits_scaling": 2}
GRANITE |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.4, "rms_norm_eps": 0.01}
NEMOTRON = DENSE | {"mamba_num_heads": 6, "mamba_head_dim": 8, "n_groups": 3, "ssm_state_size": 20, "chunk_size": 32}
NEMOTRON |= {"n_routed_experts": 8, "moe_intermediate_size": 12, "moe_shared_expert_intermediate_size": 20}
ROUTING = {"n_group": 4, "topk_group": 2, "moe_latent_size": 16, "routed_scaling_factor": 2.5, "mlp_bias": True}
OLMO = DENSE | QWEN | {"pad_token_id": 0, "eos_token_id": 1}
LFM2 = DENSE | {"full_attn_idxs": [1], "block_multiple_of": 16}
LFM2_MOE = DENSE | {"layer_types": ["conv", "full_attention"], "num_experts": 6, "moe_intermediate_size": 12}
LFM3 = DENSE | {"num_hidden_layers": 5, "sliding_window": 9, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.3, "factor": 2.0}
LFM3_ROPES = {"rope_parameters": {"full_attention": YARN, "sliding_attention": PROPORTIONAL}}
MAMBA1 = dict.fromkeys(["num_attention_heads", "num_key_value_heads", "head_dim"]) | {"state_size": 11}
JAMBA = DENSE | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 5, "mamba_d_conv": 3}
BAMBA = DENSE | {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 20, "mamba_chunk_size": 32}
FALCON = BAMBA | {"mamba_d_ssm": 48, "embedding_multiplier": 3.0, "lm_head_multiplier": 0.4, "key_multiplier": 0.6}
FALCON |= {"attention_in_multiplier": 1.3, "attention_out_multiplier": 0.7, "mlp_multipliers": [0.9, 0.6]}
FALCON |= {"ssm_in_multiplier": 1.2, "ssm_out_multiplier": 0.45, "ssm_multipliers": [0.7, 1.1, 0.6, 1.5, 0.85]}
BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "mamba_proj_bias"], True)

MODELS = [
    ("qwen3_5_text", DENSE | QWEN | {"tie_word_embeddings": True}),
    ("qwen3_5_text", DENSE | QWEN | {"attention_bias": True, "rope_parameters": YARN}),
    ("qwen3_5_moe_text", QWEN | EXPERTS),
    ("qwen3_next", DENSE | QWEN | EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    ("qwen3_next", DENSE | QWEN | EXPERTS | {"decoder_sparse_step": 2}),
    ("llama", DENSE | {"attention_bias": True, "mlp_bias": True}),
    ("llama", DENSE | {"rope_parameters": LLAMA3}),
    ("llama", DENSE | {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.5}}),
    ("llama", DENSE | {"rope_parameters": YARN | {"truncate": False, "beta_fast": 4.0, "attention_factor": 0.9}}),
    ("llama", DENSE | {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("mamba2", MAMBA | {"tie_word_embeddings": True}),
    ("mamba2", MAMBA | {"use_bias": True, "use_conv_bias": False, "time_step_limit": (0.01, 0.05)}),
    ("granitemoehybrid", GRANITE | {"position_embedding_type": "rope", "mamba_proj_bias": True}),
    ("granitemoehybrid", GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3}),
    ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "MM-E*E", "norm_topk_prob": False}),
    ("nemotron_h", NEMOTRON | ROUTING | {"layers_block_type": ["full_attention", "moe", "linear_attention", "mlp"]}),
    ("olmo_hybrid", OLMO),
    ("olmo_hybrid", OLMO | {"rope_parameters": {"rope_theta": None}, "linear_allow_neg_eigval": False}),
    ("lfm2", LFM2 | {"block_ffn_dim_multiplier": 1.5, "conv_bias": True, "conv_L_cache": 5}),
    ("lfm2", LFM2 | {"block_auto_adjust_ff_dim": False, "tie_word_embeddings": False, "rope_parameters": YARN}),
    ("lfm2_moe", LFM2_MOE | {"num_dense_layers": 1, "routed_scaling_factor": 2.5}),
    ("lfm2_moe", LFM2_MOE | {"num_dense_layers": 0, "use_expert_bias": False, "norm_topk_prob": False}),
    ("lfm3", LFM3 | {"attention_bias": True}),
    ("lfm3", LFM3 | LFM3_ROPES | {"use_sandwich_norm": False, "use_attention_gate": False}),
    ("mamba", MAMBA1 | {"use_bias": True, "use_conv_bias": False, "expand": 3, "time_step_rank": 5}),
    ("falcon_mamba", MAMBA1 | {"mixer_rms_eps": 0.1, "tie_word_embeddings": False}),
    ("jamba", JAMBA | {"expert_layer_offset": 0, "mamba_proj_bias": True}),
    ("jamba", JAMBA | {"num_experts": 1, "attn_layer_offset": 0, "mamba_expand": 1, "tie_word_embeddings": True}),
    ("bamba", BAMBA | BIASES | {"attn_layer_indices": [1]}),
    ("bamba", BAMBA | {"attn_layer_indices": [0], "rope_parameters": YARN | {"partial_rotary_factor": 0.25}}),
    ("falcon_h1", FALCON | BIASES | {"projectors_bias": True, "mamba_rms_norm": True}),
    ("falcon_h1", FALCON | {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "time_step_limit": (0.01, 0.9)}),
    ("falcon_h1", FALCON | {"mamba_d_ssm": None, "tie_word_embeddings": True}),
]
IDS = np.random.default_rng(0).integers(50, size=(2, 150))


def save(folder, model_type, fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SMALL | fields))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    routing_biases = [buffer for name, buffer in model.named_buffers() if name.endswith("_bias")]
    for parameter in [*model.parameters(), *routing_biases]:
        # Norms and biases start as constants, which would hide a mistake in them.
        if parameter.ndim == 1:
            parameter += torch.randn_like(parameter) / 4
    model.save_pretrained(folder, max_shard_size="50KB")
    return model


@pytest.mark.parametrize(("model_type", "fields"), MODELS)
def test_logits_match_whole_and_from_a_pickled_state(tmp_path, model_type, fields):
    expected = save(tmp_path, model_type, fields)(torch.from_numpy(IDS), use_cache=False).logits
    lm = linattn.load(tmp_path)
    assert_close(lm.forward(IDS), expected, 5e-5)

    _, state = lm.advance(IDS[0, :-1], lm.new_state(), output="last_logits")
    logits, _ = lm.step(IDS[0, -1], pickle.loads(pickle.dumps(state)))
    assert_close(logits, expected[0, -1], 5e-5)
    assert state.tokens == 149


def test_a_bare_infinity_is_no_limit(tmp_path):
    expected = save(tmp_path, *MODELS[10])(torch.from_numpy(IDS), use_cache=False).logits
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"time_step_limit": [0.0, float("inf")]}))
    assert_close(linattn.load(tmp_path).forward(IDS), expected, 5e-5)


def test_precision_and_quantize_outlive_a_pickle(tmp_path):
    save(tmp_path, *MODELS[0])
    whole, rounded = linattn.load(tmp_path), linattn.load(tmp_path, quantize="q8_0")
    assert (whole.precision, rounded.precision, whole.context_length) == ("exact", "fast", 200)
    assert 0 < np.abs(whole.forward(IDS) - rounded.forward(IDS)).mean() < 0.05
    assert np.array_equal(pickle.loads(pickle.dumps(rounded)).forward(IDS), rounded.forward(IDS))
    for options, words in [({"precision": "half"}, "exact, fast"), ({"quantize": "q2_k"}, "q8_0")]:
        with pytest.raises(ValueError, match=words):
            linattn.load(tmp_path, **options)


def test_a_stream_past_the_context_keeps_its_state(tmp_path):
    save(tmp_path, *MODELS[0])
    lm = linattn.load(tmp_path)
    _, state = lm.advance(IDS[0], lm.new_state())
    with pytest.raises(ValueError, match="context length of 200"):
        lm.advance(IDS[1], state, inplace=True)
    assert state.tokens == 150


def test_a_head_of_its_own_is_used_with_a_warning(tmp_path):
    expected = save(tmp_path, *MODELS[5])(torch.from_numpy(IDS)).logits
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"tie_word_embeddings": false', '"tie_word_embeddings": true'))
    with pytest.warns(UserWarning, match="tie_word_embeddings"):
        assert_close(linattn.load(tmp_path).forward(IDS), expected, 5e-5)


@pytest.mark.parametrize("kind", ["Sequence", "Token"])
def test_a_classifier_gives_the_logits_of_its_labels(tmp_path, kind):
    torch.manual_seed(0)
    fields = SMALL | DENSE | {"pad_token_id": 7, "id2label": dict(enumerate("abc"))}
    auto = getattr(transformers, f"AutoModelFor{kind}Classification")
    model = auto.from_config(transformers.AutoConfig.for_model("llama", **fields)).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    ids = IDS.copy()
    ids[0, -3:] = 7
    loaded = linattn.load(tmp_path)
    assert loaded.labels == ["a", "b", "c"]
    assert_close(loaded.forward(ids), model(torch.from_numpy(ids)).logits.numpy(), 1e-4)

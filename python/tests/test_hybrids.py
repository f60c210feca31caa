"""Tiny random models, saved by transformers, give its logits."""

import copy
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
]
IDS = np.random.default_rng(0).integers(50, size=(2, 150))


def save(folder, model_type, fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SMALL | fields))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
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

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import write_layer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import linattn

# No test may reach a host.
os.environ["HF_HUB_OFFLINE"] = "1"
# Nor fill the user's weight cache. Those that test it name a folder of their own.
os.environ["LINATTN_WEIGHT_CACHE_GB"] = "0"


@pytest.fixture(autouse=True)
def two_threads():
    linattn.set_num_threads(2)


@pytest.fixture(scope="session")
def layer_folder(tmp_path_factory):
    return write_layer(tmp_path_factory.mktemp("layer"))


@pytest.fixture(scope="session")
def language_folder(tmp_path_factory):
    """A random GLA model of one layer, whose tokens are bytes, a start token and an end token."""
    folder, rng = tmp_path_factory.mktemp("language"), np.random.default_rng(0)
    config = {"model_type": "gla", "hidden_size": 32, "num_heads": 2, "num_hidden_layers": 1, "intermediate_size": 48}
    config |= {"vocab_size": 258, "bos_token_id": 256, "eos_token_id": 257, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    layer = {
        **{f"attn.{name}_proj.weight": (16, 32) for name in "qk"},
        **{f"attn.{name}_proj.weight": (32, 32) for name in "vgo"},
        **{f"mlp.{name}_proj.weight": (48, 32) for name in ("gate", "up")},
        "mlp.down_proj.weight": (32, 48),
        "attn.gk_proj.0.weight": (16, 32),
        "attn.gk_proj.1.weight": (16, 16),
        "attn.gk_proj.1.bias": (16,),
        "attn.g_norm_swish_gate.weight": (16,),
        "attn_norm.weight": (32,),
        "mlp_norm.weight": (32,),
    }
    shapes = {"lm_head.weight": (258, 32), "model.embeddings.weight": (258, 32), "model.norm.weight": (32,)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    weights = {
        name: rng.standard_normal(shape, np.float32) / (4 if len(shape) == 2 else 1) for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")

    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder

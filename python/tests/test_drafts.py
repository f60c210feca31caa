"""Drafts in Python, in the server's answers, and in its snapshots."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from serving import needs_program, serving
from support import ROOT

import linattn
from linattn import jobs

BUILT_IN = ROOT / "models/kjv-bytes"


def with_block(folder):
    """A Qwen3.5 of one softmax layer and a draft block. Its weights are exact fractions, as the fixtures need."""
    folder.mkdir()
    shutil.copy(BUILT_IN / "tokenizer.json", folder)
    shapes = {"model.embed_tokens": (258, 8), "mtp.fc": (8, 16), "model.norm": (8,), "mtp.norm": (8,)}
    shapes |= {f"mtp.pre_fc_norm_{name}": (8,) for name in ("embedding", "hidden")}
    for layer in ("model.layers.0", "mtp.layers.0"):
        shapes |= {f"{layer}.{name}_layernorm": (8,) for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{name}_norm": (4,) for name in "qk"}
        shapes |= {f"{layer}.self_attn.{name}_proj": (16 if name == "q" else 8, 8) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj": (8, 8) for name in ("gate", "up", "down")}
    weights = {
        f"{name}.weight": ((np.arange(np.prod(shape)) ** 2 + 7 * at) % 61 / 64 - 0.5).astype(np.float32).reshape(shape)
        for at, (name, shape) in enumerate(shapes.items())
    }
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "qwen3_5_text", "vocab_size": 258, "hidden_size": 8, "intermediate_size": 8, "head_dim": 4}
    config |= {"num_hidden_layers": 1, "full_attention_interval": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    (folder / "config.json").write_text(json.dumps(config | {"partial_rotary_factor": 1, "tie_word_embeddings": True}))
    return folder


def test_every_way_to_generate_takes_draft():
    lm, prompt = linattn.load(BUILT_IN), "And the LORD said unto Moses, And the LORD"
    ways = [
        lambda **options: lm.generate(prompt, **options),
        lambda **options: lm.complete([prompt], **options)[0].text,
        lambda **options: jobs.generate(lm, [prompt], **options)[0]["text"],
    ]
    assert len({way(temperature=0, max_tokens=30, draft=draft) for way in ways for draft in ("off", "auto", 3)}) == 1
    for way in ways:
        with pytest.raises(ValueError, match="draft must be off, auto or a number up to 32"):
            way(draft=33)


@needs_program
@pytest.mark.parametrize(("draft", "accepted"), [("off", 0), (3, 6)])
def test_the_server_counts_drafts(draft, accepted):
    with serving(BUILT_IN, "--draft", draft) as client:
        answer = client.completions.create(model="m", prompt="aa", max_tokens=9, temperature=0, logit_bias={97: 100})
    details = answer.usage.completion_tokens_details
    assert answer.choices[0].text == "a" * 9
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (accepted, 0)


def read_on(model, cache, draft):
    """The cached tokens of a prompt that goes on from the fixtures', the reply, and the snapshot at its end."""
    known = set(cache.glob("*"))
    with serving(model, "--cache-dir", cache, "--backend", "scalar", "--draft", draft) as client:
        answer = client.completions.create(model="m", prompt=list(range(65)), max_tokens=6, seed=1)
    snapshot = max((path.read_bytes() for path in set(cache.glob("*")) - known), key=len)
    return answer.usage.prompt_tokens_details.cached_tokens, answer.choices[0].text, snapshot


@needs_program
@pytest.mark.parametrize("draft", ["off", 2])
@pytest.mark.parametrize("version", [1, 2])
def test_snapshots_open_with_and_without_the_block_s_keys(tmp_path, version, draft):
    model = with_block(tmp_path / "model")
    shutil.copytree(ROOT / f"tests/fixtures/draft-snapshots-v{version}", tmp_path / "cache")
    cached, text, snapshot = read_on(model, tmp_path / "cache", draft)
    _, text_afresh, snapshot_afresh = read_on(model, tmp_path / "empty", draft)
    assert (cached, text) == (16, text_afresh)
    assert snapshot.startswith(b"linattn-snapshot 1" if draft == "off" else b"linattn-snapshot 2")
    # After version 1, the block lacks the keys and values of 15 tokens: 16 floats each.
    assert len(snapshot_afresh) - len(snapshot) == (15 * 16 * 4 if (version, draft) == (1, 2) else 0)

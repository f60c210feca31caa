"""Model format 2 against PyTorch, and streams with ids."""

import pickle
import runpy

import dask.array as da
import numpy as np
import pytest
import torch
from support import ROOT, assert_close
from task_models import Task, configure, example

import linattn

SENSORS, IDS = {"kind": "linear", "width": 5}, {"kind": "embedding", "vocab_size": 50}
WAVES, TABLE = {"kind": "sinusoidal"}, {"kind": "learned", "length": 150}
FULL, ROPE = {"conv_size": 3, "output_gate": True, "head_dim": 12, "value_dim": 20}, {"theta": 500}
CONFIGS = {
    **{kind: configure(input=SENSORS, positions=WAVES, pooling=kind, d_out=3) for kind in ("mean", "first", "last")},
    "max": configure(input=IDS, pooling="max"),
    "tagger": configure(
        input=IDS, positions=TABLE, d_out=7, block={"mlp": "gelu", "norm": "layer", "placement": "post"}
    ),
    "odd width": configure(d_model=15, head_dim=8, value_dim=5, positions=WAVES),
    "rope": configure(rope=ROPE, head_dim=10),
    "bidirectional": configure(mode="bidirectional", input=SENSORS, positions=WAVES, rope=ROPE, pooling="mean"),
    **{kind: configure(mixer=kind) for kind in ("gla", "delta_net", "gated_deltanet")},
    **{f"full {kind}": configure(mixer=kind, **FULL) for kind in ("gla", "delta_net", "gated_deltanet")},
    "hybrid": configure(n_layers=3, mixer=["gla", "softmax", "linear"], rope=ROPE, conv_size=2, pooling="mean"),
}


def exported(name, folder, **options):
    theirs = Task(CONFIGS[name])
    linattn.torch.export(theirs, folder, CONFIGS[name])
    return linattn.load(folder, **options), theirs.double().requires_grad_(False)


def in_double(theirs, x):
    return theirs(x.double() if x.is_floating_point() else x)


@pytest.mark.parametrize("name", CONFIGS)
def test_whole_padded_and_resumed_sequences_agree_with_pytorch(name, tmp_path):
    (ours, theirs), x, lengths = exported(name, tmp_path), example(CONFIGS[name], tokens=150), [150, 1, 70]
    expected = in_double(theirs, x)
    assert_close(ours.forward(x), expected, 1e-4)
    assert_close(ours.forward(x[1].numpy()), expected[1], 1e-4)
    for y, row, length in zip(ours.forward(x, lengths), x, lengths, strict=True):
        assert_close(y if ours.is_pooled else y[:length], in_double(theirs, row[None, :length])[0], 1e-4)
    if name == "bidirectional":
        return
    _, states = ours.advance(x[:, :70], [ours.new_state() for _ in x])
    ours.save_states(states, tmp_path / "states")
    y, states = ours.advance(x[:, 70:149], ours.load_states(tmp_path / "states"))
    assert_close(y, in_double(theirs, x[:, :149]) if ours.is_pooled else expected[:, 70:149], 1e-4)
    last = expected if ours.is_pooled else expected[:, 149]
    assert_close(ours.step(x[:, 149], states)[0], last, 1e-4)
    assert_close(ours.step(x[2, 149], states[2])[0], last[2], 1e-4)


def test_packed_sequences_pool_apart_and_an_empty_one_gives_zeros(tmp_path):
    (ours, _), x = exported("mean", tmp_path), example(CONFIGS["mean"])[0]
    y = ours.forward(x, cu_seqlens=[0, 9, 9, 40])
    assert_close(y, torch.stack([ours.forward(x[:9]), torch.zeros(3), ours.forward(x[9:])]))
    assert (ours.input_width, ours.vocab_size, ours.output_width, ours.is_pooled) == (5, None, 3, True)


def test_quantising_changes_the_result_a_little(tmp_path):
    (ours, theirs), x = exported("tagger", tmp_path, quantize="q8_0"), example(CONFIGS["tagger"])
    assert 1e-4 < (ours.forward(x) - theirs(x)).abs().max() < 0.1


def test_input_of_the_wrong_kind_is_refused(tmp_path):
    ours, _ = exported("tagger", tmp_path)
    with pytest.raises(TypeError, match="must hold integers"):
        ours.forward(np.zeros((2, 4), np.float32))
    with pytest.raises(ValueError, match=r"token id 50 at position \[0, 1\]"):
        ours.forward(np.array([3, 50]))
    with pytest.raises(ValueError, match="151 tokens, past the model's context length of 150"):
        ours.forward(np.zeros(151, int))


def test_ids_stay_with_their_streams(tmp_path):
    ours, _ = exported("mean", tmp_path)
    _, states = ours.advance(example(CONFIGS["mean"], 2), [ours.new_state("pump"), ours.new_state("Lüfter 2")], [4, 9])
    ours.save_states(pickle.loads(pickle.dumps(states)), tmp_path / "states")
    assert [(state.id, state.tokens) for state in ours.load_states(tmp_path / "states")] == [
        ("pump", 4),
        ("Lüfter 2", 9),
    ]
    with pytest.raises(ValueError, match="same id"):
        ours.save_states([states[0], states[0].copy()], tmp_path / "states")


def test_the_dask_example_takes_ids_and_pools(tmp_path, language_folder):
    forward = runpy.run_path(str(ROOT / "examples/dask_forward.py"))["forward"]
    cases = [(exported(name, tmp_path / name)[0], example(CONFIGS[name])) for name in ("tagger", "max", "mean")]
    for model, x in [*cases, (linattn.load(language_folder), cases[0][1])]:
        y, expected = forward(model, da.from_array(x.numpy(), chunks=2)), model.forward(x.numpy())
        assert y.shape == expected.shape
        assert np.array_equal(y.compute(scheduler="synchronous"), expected)

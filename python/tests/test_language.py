import pickle

import numpy as np
import pytest
import torch
from support import CASES, assert_close

import linattn

IDS = np.random.default_rng(0).integers(256, size=(3, 40))


@pytest.fixture
def model(language_folder):
    return linattn.load(language_folder)


@pytest.mark.parametrize("name", ["gla", "delta-net", "gated-deltanet", "linear-attn", "linear-attn-elu"])
def test_logits_agree_with_fla(name):
    folder = CASES / "models" / f"fla-{name}"
    if not folder.exists():
        pytest.skip(f"there is no {folder}")
    assert_close(linattn.load(folder).forward(np.load(folder / "input.npy")), np.load(folder / "expected.npy"), 1e-4)


def test_each_output(model):
    logits = model.forward(IDS)
    assert (type(model), model.vocab_size, model.d_model) == (linattn.LanguageModel, 258, 32)
    assert (logits.shape, logits.dtype) == ((3, 40, 258), np.float32)
    assert model.forward(IDS, output="hidden").shape == (3, 40, 32)
    assert_close(model.forward(IDS, output="last_logits"), logits[:, -1])
    assert_close(model.forward(IDS[0], output="last_logits"), logits[0, -1])
    chosen = np.take_along_axis(torch.from_numpy(logits).log_softmax(-1).numpy()[:, :-1], IDS[:, 1:, None], -1)
    assert_close(model.log_likelihoods(IDS), np.pad(chosen[..., 0], [(0, 0), (1, 0)]))


@pytest.mark.parametrize("kind", [np.ndarray.tolist, np.uint8, np.asfortranarray, torch.from_numpy])
def test_each_kind_of_ids(model, kind):
    logits = model.forward(kind(IDS))
    assert torch.is_tensor(logits) == (kind is torch.from_numpy)
    assert np.array_equal(logits, model.forward(IDS))


def test_ragged_batches(model):
    lengths, whole = np.array([40, 1, 7]), model.log_likelihoods(IDS)
    real = np.arange(40) < lengths[:, None]
    assert_close(model.log_likelihoods(np.where(real, IDS, -100), lengths), whole * real)
    assert_close(model.log_likelihoods(IDS[real], cu_seqlens=[0, 40, 41, 48]), whole[real])
    last = model.forward(IDS[real], cu_seqlens=[0, 40, 41, 48], output="last_logits")
    assert_close(last, model.forward(IDS)[range(3), lengths - 1])


def test_streams(model, tmp_path):
    logits = model.forward(IDS)
    first, states = model.advance(IDS[:, :20], [model.new_state()] * 3, output="log_likelihoods")
    model.save_states(states, tmp_path / "states")
    rest, _ = model.advance(IDS[:, 20:], model.load_states(tmp_path / "states"), output="log_likelihoods")
    assert_close(np.hstack([first, rest]), model.log_likelihoods(IDS))
    assert_close(model.step(IDS[:, 20], states)[0], logits[:, 20])
    assert_close(model.step(int(IDS[1, 20]), pickle.loads(pickle.dumps(states[1])))[0], logits[1, 20])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"ids": [[1, 2, 3], [4, 5, 258]]}, ValueError, "258"),
        ({"ids": [[1, 2, 3], [4, 5, -1]]}, ValueError, r"-1 at position \[1, 2\]"),
        ({"ids": [2**32 + 1]}, ValueError, "4294967297"),
        ({"ids": [[1, 2], [3]]}, ValueError, "differ in length"),
        ({"ids": [1.0]}, TypeError, "integers"),
        ({"ids": "text"}, TypeError, "integers"),
        ({"ids": 1}, ValueError, "expected shape"),
        ({"ids": [1], "output": "odds"}, ValueError, "odds"),
    ],
)
def test_bad_arguments(model, arguments, error, message):
    with pytest.raises(error, match=message):
        model.forward(**arguments)

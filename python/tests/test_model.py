import json
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import assert_close, layer_weights, linear_oracle, normal, run_python, write_layer

import linattn

X = normal(3, 40, 32, seed=9)


@pytest.fixture
def model(layer_folder):
    return linattn.load(layer_folder)


def test_forward(model):
    weights = layer_weights()
    q, k, v = ((X @ weights[f"{name}_proj.weight"].T).reshape(3, 40, 4, 8) for name in "qkv")
    expected = linear_oracle(q, k, v).reshape(X.shape) @ weights["o_proj.weight"].T
    assert (type(model), model.d_model) == (linattn.Model, 32)
    assert_close(model.forward(X), expected)
    assert_close(model.forward(X[1]), expected[1])


def test_ragged_batches(model):
    lengths, whole = [40, 0, 7], model.forward(X)
    real = np.arange(40) < np.array(lengths)[:, None]
    assert_close(model.forward(np.where(real[..., None], X, np.nan), lengths), whole * real[..., None])
    assert_close(model.forward(X[real], cu_seqlens=[0, 40, 40, 47]), whole[real])


def test_one_stream(model, tmp_path):
    whole, start = model.forward(X[0]), model.new_state()
    y, state = model.advance(X[0, :38], start)
    assert_close(y, whole[:38])
    assert (start.tokens, state.tokens) == (0, 38)

    model.save_state(state, tmp_path / "state")
    state = model.load_state(tmp_path / "state")
    for token in (38, 39):
        y, after = model.step(X[0, token], state, inplace=True)
        assert after is state
        assert_close(y, whole[token])


def test_many_streams(model, tmp_path):
    lengths = [39, 0, 7]
    _, states = model.advance(X, [model.new_state()] * 3, lengths)
    model.save_states(states, tmp_path / "states")
    y, states = model.step(X[range(3), lengths], model.load_states(tmp_path / "states"))
    assert_close(y, model.forward(X)[range(3), lengths])
    assert [state.tokens for state in states] == [40, 1, 8]


def test_one_layer_of_a_larger_file(model, layer_folder, tmp_path):
    save_file({f"a.b.{name}": weight for name, weight in layer_weights().items()}, tmp_path / "big.safetensors")
    part = linattn.load(tmp_path / "big.safetensors", config=layer_folder / "config.json", prefix="a.b")
    assert np.array_equal(part.forward(X), model.forward(X))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, s: m.forward(X[..., :16]), ValueError, r"\[tokens, 32\]"),
        (lambda m, s: m.forward(X[0, 0]), ValueError, r"\[tokens, 32\]"),
        (lambda m, s: m.forward(X, [1, 2]), ValueError, "lengths"),
        (lambda m, s: m.forward(X, [1, 2, -3]), ValueError, "lengths has -3"),
        (lambda m, s: m.forward(X, cu_seqlens=[0, 120]), ValueError, "batch of one"),
        (lambda m, s: m.advance(X[:1], s, [41], inplace=True), ValueError, "length 41"),
        (lambda m, s: m.advance(X, s, inplace=True), ValueError, "states"),
        (lambda m, s: m.advance(X[:2], [s, s], inplace=True), ValueError, "twice"),
        (lambda m, s: m.advance(X, None), TypeError, "State"),
        (lambda m, s: m.step(X[0], s, inplace=True), ValueError, r"expected shape \[32\]"),
        (lambda m, s: m.load_state("absent"), FileNotFoundError, "absent"),
        (lambda m, s: m.save_state(s, "absent/state"), OSError, "absent"),
    ],
)
def test_bad_calls_change_no_state(model, call, error, message):
    state = model.new_state()
    with pytest.raises(error, match=message):
        call(model, state)
    assert state.tokens == 0


def test_states_belong_to_their_model(model, tmp_path):
    with pytest.raises(ValueError, match="different model"):
        linattn.load(write_layer(tmp_path, seed=1)).step(X[0, 0], model.new_state())
    with pytest.raises(ValueError, match="bidirectional"):
        linattn.load(write_layer(tmp_path, mode="bidirectional")).new_state()


def test_bad_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        linattn.load(tmp_path / "absent")
    (write_layer(tmp_path) / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(ValueError, match="config.json.*bert"):
        linattn.load(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not limit a process's data")
def test_states_that_cannot_fit_are_an_error():
    code = """if True:
        import linattn, numpy, resource
        q = numpy.ones((40000, 1, 8, 64), "f4")
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        for attend in linattn.linear_attention, linattn.gated_attention:
            try:
                attend(q, q, q)
            except MemoryError:
                print("refused")
    """
    assert run_python(code).split() == ["refused"] * 2

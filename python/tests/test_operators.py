import copy
import pickle

import numpy as np
import pytest
from support import assert_close, gated_oracle, linear_oracle, log_decay, normal, qkv, unit_interval

import linattn


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "strict", "eps": 0.5},
        {"mode": "bidirectional", "feature_map": "relu"},
        {"feature_map": "identity", "normalize": False},
        {"key_mask": unit_interval(2, 37) > 0.3},
    ],
)
def test_linear_attention(options):
    assert_close(linattn.linear_attention(*qkv(), **options)[0], linear_oracle(*qkv(), **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"decay": log_decay(2, 37, 3), "scale": 0.7},
        {"decay": log_decay(2, 37, 3, 24), "state": normal(2, 3, 24, 20)},
        {"beta": unit_interval(2, 37, 1)},
        {"decay": log_decay(2, 37, 3), "beta": unit_interval(2, 37, 3), "qk_l2norm": True},
    ],
)
def test_gated_attention(options):
    for got, expected in zip(linattn.gated_attention(*qkv(), **options), gated_oracle(*qkv(), **options), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("shape", [(24,), (5, 24), (2, 3, 2, 2, 24)])
def test_norms(shape):
    x, weight, bias = normal(*shape) + 1, normal(24, seed=1), normal(24, seed=2)
    assert_close(linattn.rms_norm(x, weight, eps=0.1), x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * weight)
    standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    assert_close(linattn.layer_norm(x, weight, bias), standard * weight + bias)
    assert_close(linattn.layer_norm(x, weight), standard * weight)


OPERATORS = pytest.mark.parametrize("operator", [linattn.linear_attention, linattn.gated_attention])


@OPERATORS
def test_a_state_is_changed_only_when_asked(operator):
    whole, _ = operator(*qkv())
    _, state = operator(*(x[:, :20] for x in qkv()))
    rest = [x[:, 20:] for x in qkv()]
    for inplace in (False, False, True):
        out, after = operator(*rest, state=state, inplace=inplace)
        assert_close(out, whole[:, 20:])
        assert (after is state) == inplace
    assert not np.allclose(operator(*rest, state=state)[0], out)


@OPERATORS
def test_packed_sequences_are_separate(operator):
    inputs = qkv(batch=1)
    out, state = operator(*inputs, cu_seqlens=[0, 10, 10, 37])
    assert state.shape == (3, 3, 24, 20)
    assert_close(out[:, 10:], operator(*(x[:, 10:] for x in inputs))[0])


@OPERATORS
@pytest.mark.parametrize(("batch", "tokens"), [(0, 5), (2, 0)])
def test_nothing_in_gives_nothing_out(operator, batch, tokens):
    out, state = operator(*qkv(batch, tokens))
    assert (out.shape, state.shape) == ((batch, tokens, 3, 20), (batch, 3, 24, 20))
    assert not (state if isinstance(state, np.ndarray) else state.sums()[0]).any()


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda state: pickle.loads(pickle.dumps(state))])
def test_a_linear_state_is_cloned_exactly(clone):
    _, state = linattn.linear_attention(*qkv(tokens=5000))
    cloned, _ = linattn.linear_attention(*qkv(), state=clone(state), inplace=True)
    assert np.array_equal(cloned, linattn.linear_attention(*qkv(), state=state)[0])


def test_a_linear_state_is_its_sums():
    q, k, v = qkv()
    _, state = linattn.linear_attention(q, k, v, feature_map="identity")
    kv, z = state.sums()
    assert_close(kv, np.einsum("bthk,bthv->bhkv", k, v))
    assert_close(z, k.sum(1))
    resumed = (linattn.linear_attention(q, k, v, state=start)[0] for start in (state, linattn.LinearState(kv, z)))
    assert_close(*resumed)


def test_every_back_end():
    before = linattn.backend()
    assert "scalar" in linattn.backends()
    try:
        for name in linattn.backends():
            linattn.set_backend(name)
            assert (linattn.backend(), linattn.get_num_threads()) == (name, 2)
            assert_close(linattn.linear_attention(*qkv())[0], linear_oracle(*qkv()))
    finally:
        linattn.set_backend(before)


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    ("operator", "change", "error", "message"),
    [
        ("linear", {"q": normal(37, 3, 24)}, ValueError, r"q: expected shape \[batch"),
        ("linear", {"k": normal(2, 37, 3, 8)}, ValueError, "k: expected shape"),
        ("linear", {"v": [[1.0]]}, TypeError, "v must be a NumPy array"),
        ("linear", {"v": np.ones((2, 37, 3, 20), np.uint16)}, TypeError, "v is uint16"),
        ("linear", {"mode": "casual"}, ValueError, "mode: .*`casual`.*`causal`"),
        ("linear", {"eps": -1}, ValueError, "eps"),
        ("linear", {"key_mask": np.ones((37, 2), bool)}, ValueError, "key_mask: expected shape"),
        ("linear", {"key_mask": np.zeros((2, 37))}, TypeError, "key_mask is float64"),
        ("linear", {"cu_seqlens": [0, -1]}, ValueError, "cu_seqlens has -1"),
        ("linear", {"cu_seqlens": [0.0, 37.0]}, TypeError, "integers"),
        ("linear", {"cu_seqlens": []}, ValueError, "cu_seqlens"),
        ("linear", {"state": normal(2, 3, 24, 20)}, TypeError, "LinearState"),
        ("gated", {"decay": normal(2, 37)}, ValueError, "decay: expected shape"),
        ("gated", {"decay": normal(2, 36, 3)}, ValueError, "decay"),
        ("gated", {"beta": normal(2, 37, 3, 20)}, ValueError, "beta: expected shape"),
        ("gated", {"state": normal(2, 3, 20, 24)}, ValueError, "state: expected shape"),
        ("gated", {"state": np.zeros((2, 3, 24, 20)), "inplace": True}, TypeError, "float32"),
        ("gated", {"state": np.zeros((2, 3, 24, 20), ">f4"), "inplace": True}, TypeError, "float32"),
        ("gated", {"state": normal(20, 24, 3, 2).T, "inplace": True}, ValueError, "contiguous"),
        ("gated", {"state": read_only(normal(2, 3, 24, 20)), "inplace": True}, ValueError, "read-only"),
    ],
)
def test_bad_arguments(operator, change, error, message):
    with pytest.raises(error, match=message):
        getattr(linattn, f"{operator}_attention")(**dict(zip("qkv", qkv(), strict=True)) | change)


@pytest.mark.parametrize(
    ("x", "weight", "message"),
    [((), (1,), "one axis"), ((4, 6), (3,), "weight: expected"), ((4, 6), (1, 6), "weight"), ((4, 0), (0,), "width")],
)
def test_bad_norms(x, weight, message):
    with pytest.raises(ValueError, match=message):
        linattn.rms_norm(np.ones(x), np.ones(weight))


@pytest.mark.parametrize(
    ("setting", "value"), [("num_threads", n) for n in (0, -1, 10**6, 10**30)] + [("backend", "x")]
)
def test_a_bad_setting_changes_nothing(setting, value):
    before = linattn.backend(), linattn.get_num_threads()
    with pytest.raises(ValueError, match="thread count|back end"):
        getattr(linattn, f"set_{setting}")(value)
    assert (linattn.backend(), linattn.get_num_threads()) == before


@pytest.mark.parametrize("width", [24, 130])
def test_dplr_attention_in_pieces_and_with_shared_keys(width):
    # The wider state runs in chunks.
    q, k, v = qkv(key_dim=width, value_dim=width)
    factors = {"a": k[:, ::-1] / 4, "b": q / 4, "decay": log_decay(*k.shape)}
    q, k = q[:, :, :1], k[:, :, :1]
    expected, last = gated_oracle(q, k, v, **factors)
    state = None
    for piece in (slice(0, 1), slice(1, 36), slice(36, 37)):
        own = {name: x[:, piece] for name, x in factors.items()}
        out, state = linattn.dplr_attention(q[:, piece], k[:, piece], v[:, piece], state=state, **own)
        assert_close(out, expected[:, piece])
    assert_close(state, last)


def test_dplr_attention_names_what_is_wrong():
    q, k, v = qkv()
    with pytest.raises(ValueError, match=r"b: expected shape \[2, 37, 3, 24\]"):
        linattn.dplr_attention(q, k, v, k, v)
    with pytest.raises(ValueError, match="more query heads"):
        linattn.dplr_attention(q, k[:, :, :1], v[:, :, :1], k[:, :, :1], k[:, :, :1])

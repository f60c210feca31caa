import functools
import inspect

import numpy as np
import pytest
import torch
from support import assert_close, gated_oracle, linear_oracle, log_decay, normal, qkv, unit_interval

from linattn import fla

Q, K, V = map(torch.from_numpy, qkv())
G, GK, GAMMA = (torch.from_numpy(log_decay(*shape)) for shape in [(2, 37, 3), (2, 37, 3, 24), (3,)])
BETA, START = torch.from_numpy(unit_interval(2, 37, 3)), torch.from_numpy(normal(2, 3, 24, 20))
ONES, FIXED = torch.ones(2, 37, 3), GAMMA.expand(2, 37, 3)
RAW = {"g": G, "use_gate_in_kernel": True, "A_log": GAMMA, "dt_bias": -GAMMA}
RAW |= {"beta": BETA, "use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
COOKED = {"decay": -GAMMA.exp() * (G - GAMMA).exp().log1p(), "beta": 2 * BETA.sigmoid()}
RETAINED = torch.tensor([31 / 32, 63 / 64, 127 / 128]).log().expand(2, 37, 3)
BIAS = torch.from_numpy(normal(3, 24))
RAW_KDA = RAW | {"g": GK, "dt_bias": BIAS.flatten()}
RATE = GAMMA.exp()[:, None]
RANK_ONE = {"a": -K.flip(1) / 2, "b": K.flip(1) * BETA[..., None]}


def both(name):
    return [getattr(fla, f"{form}_{name}") for form in ("chunk", "fused_recurrent")]


@pytest.mark.parametrize(
    ("functions", "theirs", "ours"),
    [
        (both("linear_attn"), {"normalize": False}, {}),
        ([fla.fused_recurrent_linear_attn, *both("simple_gla"), fla.fused_recurrent_gla], {}, {}),
        (both("simple_gla"), {"g": G, "scale": 0.3}, {"decay": G, "scale": 0.3}),
        (both("simple_gla"), {"g_gamma": GAMMA}, {"decay": FIXED}),
        ([fla.fused_recurrent_simple_gla], {"g": G, "g_gamma": GAMMA}, {"decay": G + FIXED}),
        ([fla.chunk_gla], {"g": GK}, {"decay": GK}),
        ([fla.fused_recurrent_gla], {"gk": GK}, {"decay": GK}),
        (both("delta_rule"), {"beta": BETA, "use_qk_l2norm_in_kernel": True}, {"beta": BETA, "qk_l2norm": True}),
        ([fla.fused_recurrent_delta_rule, fla.fused_recurrent_gated_delta_rule], {}, {"beta": ONES}),
        (both("gated_delta_rule"), {"g": G, "beta": BETA}, {"decay": G, "beta": BETA}),
        (both("gated_delta_rule"), RAW | {"use_qk_l2norm_in_kernel": True}, COOKED | {"qk_l2norm": True}),
        ([fla.fused_recurrent_gated_delta_rule], {"g": G, "gk": GK}, {"decay": GK + G[..., None], "beta": ONES}),
        (both("retention"), {"scale": 0.3}, {"decay": RETAINED, "scale": 0.3}),
        (both("kda"), {"g": GK, "beta": BETA, "safe_gate": True, "lower_bound": -5}, {"decay": GK, "beta": BETA}),
        (
            both("kda"),
            {"g": GK, "beta": BETA, "use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True},
            {"decay": -GK.exp().log1p(), "beta": BETA, "qk_l2norm": True},
        ),
        (both("dplr_delta_rule"), RANK_ONE | {"gk": GK}, RANK_ONE | {"decay": GK}),
        (both("kda"), RAW_KDA, COOKED | {"decay": -RATE * (GK + BIAS).exp().log1p()}),
        (both("kda"), RAW_KDA | {"lower_bound": -2}, COOKED | {"decay": -2 / (1 + (-RATE * (GK + BIAS)).exp())}),
    ],
)
def test_each_operator(functions, theirs, ours):
    for function in functions:
        out, state = function(Q, K, V, **theirs)
        assert_close(out, gated_oracle(Q, K, V, **ours)[0])
        assert state is None
        results = function(Q, K, V, initial_state=START, output_final_state=True, **theirs)
        for got, expected in zip(results, gated_oracle(Q, K, V, state=START, **ours), strict=True):
            assert_close(got, expected)


@pytest.mark.parametrize(
    ("functions", "gates"),
    [
        ([*both("simple_gla"), fla.fused_recurrent_gla, fla.fused_recurrent_retention], ()),
        (both("kda"), (GK, BETA)),
        ([fla.chunk_gla], (GK,)),
        ([fla.chunk_gated_delta_rule], (G, BETA)),
        ([fla.fused_recurrent_gated_delta_rule], (G,)),
    ],
)
def test_states_with_values_first(functions, gates):
    for function in functions:
        out, state = function(Q, K, V, *gates, initial_state=START, output_final_state=True)
        turned = function(Q, K, V, *gates, initial_state=START.mT, output_final_state=True, state_v_first=True)
        assert torch.equal(turned[0], out) and torch.equal(turned[1], state.mT) and turned[1].is_contiguous()


def test_rwkv7_has_the_defaults_of_each_form():
    expected, last = gated_oracle(Q, K, V, GK, scale=1, **RANK_ONE)
    out, state = fla.chunk_rwkv7(Q, GK, K, V, **RANK_ONE, safe_gate=True, lower_bound=-5, chunk_size=64)
    assert_close(out, expected)
    assert state is None
    out, state = fla.fused_recurrent_rwkv7(Q, GK, K, V, **RANK_ONE)
    assert_close(out, expected / 24**0.5)
    assert_close(state, last)


def test_the_old_name_of_state_v_first():
    with pytest.warns(DeprecationWarning):
        _, state = fla.fused_recurrent_gla(Q, K, V, output_final_state=True, transpose_state_layout=True)
    assert state.shape == (2, 3, 20, 24)


def test_more_value_heads():
    q, k = Q[:, :, :1], K[:, :, :1]
    assert_close(fla.chunk_gated_delta_rule(q, k, V, G, BETA)[0], gated_oracle(q, k, V, G, BETA)[0])


@pytest.mark.parametrize("function", both("linear_attn"))
def test_normalised_attention_resumes_from_a_pair(function):
    q, k = Q.abs(), K.abs()
    first, pair = function(q[:, :9], k[:, :9], V[:, :9], output_final_state=True, normalize=True)
    rest, (kv, z) = function(q[:, 9:], k[:, 9:], V[:, 9:], initial_state=pair, normalize=True)
    assert_close(torch.cat([first, rest], 1), linear_oracle(q, k, V, feature_map="identity", eps=0))
    assert kv is None
    assert_close(z, k.sum(1, keepdim=True))
    # So small a scale brings fla's 1e-10 into play.
    expected = linear_oracle(q, k, V, feature_map="identity", eps=10)
    assert_close(function(q, k, V, scale=1e-11, normalize=True)[0], expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_packed_and_reversed_sequences(reverse):
    cuts, step = [0, 30, 37], -1 if reverse else 1
    options = {"initial_state": START, "output_final_state": True, "reverse": reverse, "cu_seqlens": torch.tensor(cuts)}
    buffer = torch.empty(1, 37, 3, 20)
    out, states = fla.fused_recurrent_gla(Q[:1], K[:1], V[:1], GK[:1], out=buffer, **options)
    _, (kv, z) = fla.fused_recurrent_linear_attn(Q[:1], K[:1], V[:1], normalize=True, **options)
    assert out is buffer
    for at in range(2):
        *inputs, decay, got = (x.numpy()[:1, cuts[at] : cuts[at + 1]][:, ::step] for x in (Q, K, V, GK, out))
        expected, state = gated_oracle(*inputs, decay, state=START[at : at + 1])
        assert_close(got, expected)
        assert_close(states[at], state[0])
        assert_close(kv[at], gated_oracle(*inputs, state=START[at : at + 1])[1][0])
        assert_close(z[at], np.sum(inputs[1], 1))


def test_half_precision_keeps_a_float32_state():
    out, state = fla.chunk_gla(Q.bfloat16(), K.bfloat16(), V.bfloat16(), GK, output_final_state=True)
    assert (out.dtype, state.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("function", "gates", "argument", "value"),
    [
        *[(function, (), "gv", V) for function in (fla.fused_recurrent_gla, fla.fused_recurrent_gated_delta_rule)],
        *[
            (fla.chunk_gated_delta_rule, (G, BETA), argument, value)
            for argument, value in {
                "allow_neg_eigval": True,
                "use_gate_in_kernel": True,
                "A_log": GAMMA,
            }.items()
        ],
        (fla.chunk_gla, (), "g", G),
        *[(function, (GK, BETA), "A_log", GAMMA) for function in both("kda")],
        (functools.partial(fla.chunk_kda, beta=BETA), (), "g", G),
        (functools.partial(fla.chunk_kda, use_gate_in_kernel=True), (GK, BETA), "dt_bias", GAMMA),
        (functools.partial(fla.chunk_kda, use_gate_in_kernel=True), (GK, BETA), "safe_gate", True),
        (fla.chunk_simple_gla, (), "g", GK),
        (fla.chunk_simple_gla, (G,), "g_gamma", GAMMA),
        (fla.fused_recurrent_delta_rule, (), "beta", V),
        (fla.fused_recurrent_linear_attn, (), "initial_state", (START, None)),
        (fla.chunk_linear_attn, (), "scale", 0),
    ],
)
def test_no_argument_is_ignored(function, gates, argument, value):
    with pytest.raises((TypeError, ValueError), match=rf"`{argument}`|^{argument}:"):
        function(Q, K, V, *gates, **{argument: value})


GATES = {"gla": (GK,), "simple_gla": (G,), "delta_rule": (BETA,), "gated_delta_rule": (G,), "kda": (GK, BETA)}
GATES |= {"dplr_delta_rule": (*RANK_ONE.values(), GK)}
HINTS = {"chunk_size": 32, "chunk_indices": torch.tensor([[0, 0], [1, 0]]), "disable_recompute": True}
HINTS |= {"use_graph": True, "max_num_seqs": 3, "safe_gate": True, "cu_seqlens_cpu": torch.tensor([0, 30, 37, 37])}
HINTS |= {"head_first": False, "cp_context": None, "return_intermediate_states": False}


def packed_call(name):
    """The function's arguments, with the empty last sequence that `use_graph` asks for."""
    gates = GATES.get(name.removeprefix("chunk_").removeprefix("fused_recurrent_"), ())
    options = {"cu_seqlens": torch.tensor([0, 30, 37, 37]), "output_final_state": True}
    if "gated_delta_rule" in name:
        options["beta"] = BETA[:1]
    inputs = (Q, GK, K, V, *RANK_ONE.values()) if "rwkv7" in name else (Q.abs(), K.abs(), V, *gates)
    return [x[:1] for x in inputs], options


@pytest.mark.parametrize("name", fla.__all__)
def test_hints_change_nothing(name):
    function, (inputs, options) = getattr(fla, name), packed_call(name)
    torch.testing.assert_close(function(*inputs, **options, **HINTS), function(*inputs, **options), rtol=0, atol=0)


@pytest.mark.parametrize("name", fla.__all__)
def test_what_is_no_hint_is_refused(name):
    inputs, options = packed_call(name)
    others = {"head_first": True, "cp_context": object(), "return_intermediate_states": True, "intial_state": START}
    for argument, value in (others | {"cu_seqlens_cpu": torch.tensor([0, 37])}).items():
        with pytest.raises((TypeError, ValueError), match=f"`{argument}`"):
            getattr(fla, name)(*inputs, **options, **{argument: value})


@pytest.mark.parametrize("name", fla.__all__)
def test_each_function_compiles_whole(name):
    function, (inputs, options) = getattr(fla, name), packed_call(name)
    options |= HINTS | {"initial_state": START[[0, 1, 0]]}
    if "reverse" in inspect.signature(function).parameters:
        options["reverse"] = True
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*inputs, **options), function(*inputs, **options), rtol=0, atol=0)

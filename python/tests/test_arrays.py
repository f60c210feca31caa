"""Kinds of array, types of float, and layouts in memory."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_close, gated_oracle, linear_oracle, log_decay, normal, qkv, run_python

import linattn


def convert(x, dtype):
    return torch.from_numpy(x).to(dtype) if isinstance(dtype, torch.dtype) else x.astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        *[(dtype, 1e-5) for dtype in (np.float32, np.float64, ">f4", torch.float32, torch.float64)],
        *[(dtype, 1e-3) for dtype in (np.float16, ">f2", torch.float16)],
        *[(dtype, 1e-2) for dtype in (ml_dtypes.bfloat16, torch.bfloat16)],
    ],
)
def test_results_have_the_kind_and_type_of_the_input(dtype, tolerance, layer_folder):
    q, k, v, decay, start = (convert(x, dtype) for x in (*qkv(), log_decay(2, 37, 3), normal(2, 3, 24, 20)))
    x, weight, model = convert(normal(5, 32), dtype), convert(normal(32), dtype), linattn.load(layer_folder)
    plain_x, plain_weight = (a.float().numpy() if torch.is_tensor(a) else a.astype(np.float32) for a in (x, weight))
    out, state = linattn.gated_attention(q, k, v, decay=decay, state=start)
    for got, expected in [
        (out, gated_oracle(q, k, v, decay=decay, state=start)[0]),
        (linattn.linear_attention(q, k, v)[0], linear_oracle(q, k, v)),
        (linattn.rms_norm(x, weight), linattn.rms_norm(plain_x, plain_weight)),
        (model.forward(x), model.forward(plain_x)),
    ]:
        assert (type(got), got.dtype) == (type(q), q.dtype)
        assert_close(got, expected, tolerance)
    assert type(state) is type(q)
    assert state.dtype == (torch.float32 if torch.is_tensor(q) else np.float32)


def misaligned(x):
    moved = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


VIEWS = {
    "part of a fused projection": lambda x: np.concatenate([x, x], -1)[..., x.shape[-1] :],
    "heads before tokens": lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
    "every other token": lambda x: x.repeat(2, 1)[:, ::2],
    "broadcast": lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
}
COPIES = {
    "backwards": lambda x: x[:, ::-1],
    "column-major": np.asfortranarray,
    "every other column": lambda x: x.repeat(2, -1)[..., ::2],
    "one value": lambda x: np.broadcast_to(x.flat[0], x.shape),
    "misaligned": misaligned,
}


@pytest.mark.parametrize("layout", [*VIEWS, *COPIES])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("tokens", [3, 400])
def test_any_layout_gives_the_same_bits(layout, dtype, tokens, layer_folder):
    inputs = (*qkv(tokens=tokens, key_dim=32), log_decay(2, tokens, 3), normal(2, 3, 32, 20))
    strided = [(VIEWS | COPIES)[layout](x.astype(dtype)) for x in inputs]

    def results(q, k, v, decay, state):
        yield linattn.linear_attention(q, k, v)[0]
        yield from linattn.gated_attention(q, k, v, decay=decay, state=state)
        yield linattn.layer_norm(q, k[0, 0, 0])
        yield linattn.load(layer_folder).forward(q[:, :, 0])

    for got, expected in zip(results(*strided), results(*(x.copy() for x in strided)), strict=True):
        assert np.array_equal(got, expected)


@pytest.mark.parametrize("layout", VIEWS)
@pytest.mark.parametrize(
    "call", [linattn.linear_attention, linattn.gated_attention, lambda q, *_: linattn.rms_norm(q, normal(32))]
)
def test_rows_of_float32_are_not_copied(layout, call):
    inputs = [VIEWS[layout](x) for x in qkv(2, 1024, 2, 32, 32)]
    tracemalloc.start()
    call(*inputs)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert inputs[0].nbytes <= peak < 1.5 * inputs[0].nbytes


def test_a_tensor_state_changes_in_place():
    inputs, state = [torch.from_numpy(x) for x in qkv()], torch.zeros(2, 3, 24, 20)
    assert linattn.gated_attention(*inputs, state=state, inplace=True)[1] is state
    assert_close(state, gated_oracle(*inputs)[1])


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_state_that_is_also_an_input_does_not_change_in_place(kind):
    x = kind(normal(1, 4, 4, 4))
    with pytest.raises(ValueError, match="in place"):
        linattn.gated_attention(x, x, x, state=x, inplace=True)
    assert np.array_equal(x, normal(1, 4, 4, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_gradients_are_refused_while_autograd_is_on(dtype):
    x, weight = torch.ones(4, dtype=dtype), torch.nn.Parameter(torch.full((4,), 2.0, dtype=dtype))
    with pytest.raises(ValueError, match="weight requires gradients.*no_grad"):
        linattn.rms_norm(x, weight)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(linattn.rms_norm(x, weight), [2] * 4)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(4, device="meta"), ValueError, "x is on meta"),
        (torch.ones(4).to_sparse(), TypeError, "sparse"),
        (torch.ones(4, dtype=torch.int32), TypeError, "int32"),
        (np.ones(4, complex), TypeError, "complex"),
    ],
)
def test_other_arrays_are_refused(x, error, message):
    with pytest.raises(error, match=message):
        linattn.rms_norm(x, np.ones(4))


def test_pytorch_is_imported_only_when_asked_for():
    code = """
import sys, numpy, linattn
x = numpy.ones((1, 2, 3, 4))
linattn.gated_attention(x, x, x, cu_seqlens=[0, 2])
print("torch" in sys.modules, callable(linattn.torch.accelerate), "transformers" in sys.modules)
"""
    assert run_python(code) == "False True False"


@pytest.mark.parametrize("hold", [lambda y: y, lambda y: y[5:, ::2].T, torch.from_numpy, memoryview])
def test_a_large_result_is_overwritten_only_once_nothing_refers_to_it(hold):
    x, gain = np.ones((4096, 1025), np.float32), np.ones(1025, np.float32)
    first = linattn.rms_norm(x, gain)
    address, held = first.ctypes.data, hold(first)
    del first
    second = linattn.rms_norm(x, 2 * gain)
    assert second.ctypes.data != address
    assert np.allclose(np.asarray(held), 1)
    del held
    assert linattn.rms_norm(x, gain).ctypes.data == address
    assert np.allclose(second, 2)

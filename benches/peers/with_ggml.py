"""ggml 0.21's gated operators, from the native build whose libraries are in $GGML_LIB_DIR."""

import ctypes
import os

import numpy as np
from workloads import Array, Inputs, Run, Workload


def prepare(w: Workload, t: Inputs, threads: int) -> Run | None:
    folder = os.environ.get("GGML_LIB_DIR")
    if not folder or "decay" not in t:
        return None
    base, cpu = (ctypes.CDLL(f"{folder}/libggml-{n}.so", ctypes.RTLD_GLOBAL) for n in ("base", "cpu"))

    class Params(ctypes.Structure):
        _fields_ = [("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool)]

    def call(name: str, *args: object) -> ctypes.c_void_p:
        function = getattr(base, "ggml_" + name)
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*args))

    def view(tensor: ctypes.c_void_p, size: int) -> Array:
        return np.ctypeslib.as_array(ctypes.cast(call("get_data", tensor), ctypes.POINTER(ctypes.c_float)), (size,))

    context = call("init", Params(1 << 32, None, False))

    def tensor(a: Array) -> ctypes.c_void_p:
        made = call("new_tensor_4d", context, 0, *map(ctypes.c_int64, (*a.shape[::-1], 1, 1, 1)[:4]))
        view(made, a.size)[:] = a.ravel()
        return made

    if w.kind == "gated":
        k, v, q, gate = (
            tensor(a.reshape(-1, w.heads, w.head_dim)) for a in (t["k"], t["v"], t["q"], np.exp(t["decay"]))
        )
        state = tensor(t["state"].reshape(w.batch, -1))
        node = call("gated_linear_attn", context, k, v, q, gate, state, ctypes.c_float(w.head_dim**-0.5))
    elif w.kind == "rwkv7":
        rows = (a.reshape(-1, w.heads, w.head_dim) for a in (t["q"], np.exp(t["decay"]), *(t[n] for n in "kvab")))
        node = call("rwkv_wkv7", context, *map(tensor, rows), tensor(t["state"].swapaxes(2, 3).reshape(w.batch, -1)))
    else:
        arrays = (t["q"], t["k"], t["v"], t["decay"][..., None], t["beta"][..., None], t["state"].swapaxes(2, 3))
        node = call("gated_delta_net", context, *map(tensor, arrays), ctypes.c_int64(1))
    graph = call("new_graph", context)
    call("build_forward_expand", graph, node)
    out = view(node, t["v"].size)

    def run() -> Array:
        cpu.ggml_graph_compute_with_ctx(context, graph, threads)
        return out

    return run

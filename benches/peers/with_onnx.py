"""ONNX Runtime, with its fused LinearAttention operator wherever that applies."""

from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import NodeProto, TensorProto, helper, numpy_helper
from workloads import EPS, Array, Inputs, Run, Workload


class Graph:
    """Just enough of an ONNX graph builder to chain nodes."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def const(self, value: object, dtype: type = np.float32) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def op(self, kind: str, *inputs: str, outputs: int = 1, **attributes: Any) -> Any:
        names = [f"n{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(kind, list(inputs), names, **attributes))
        return names[0] if outputs == 1 else names

    def runner(self, feeds: Inputs, outputs: list[str], threads: int) -> Run:
        info = helper.make_tensor_value_info
        graph = helper.make_graph(
            self.nodes,
            "peer",
            [info(n, TensorProto.FLOAT, a.shape) for n, a in feeds.items()],
            [info(n, TensorProto.FLOAT, None) for n in outputs],
            self.constants,
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        session = ort.InferenceSession(model.SerializeToString(), options)
        return lambda: session.run(None, feeds)[0]


def prepare(w: Workload, t: Inputs, threads: int, int8: bool = False) -> Run:
    g = Graph()
    packed = {n: a.reshape(w.batch, w.tokens, -1) for n, a in t.items() if n in ("q", "k", "v", "x", "decay", "beta")}
    fused: dict[str, Any] = {"domain": "com.microsoft", "q_num_heads": w.heads, "kv_num_heads": w.heads, "outputs": 2}
    if "decay" in t:
        beta = ["beta"] if "beta" in t else []
        outputs = g.op("LinearAttention", "q", "k", "v", "state", "decay", *beta, update_rule=w.kind, **fused)
        return g.runner({**packed, "state": t["state"]}, outputs, threads)

    def heads(x: str) -> Any:
        return g.op("Reshape", x, g.const([w.batch, w.tokens, w.heads, -1], np.int64))

    def merge(x: str) -> Any:
        return g.op("Reshape", x, g.const([w.batch, w.tokens, -1], np.int64))

    def project(x: str, weight: Array) -> Any:
        if not int8:
            return g.op("MatMul", x, g.const(weight.T))
        # What its dynamic quantiser and its optimiser make of a product, with a scale for each output.
        scales = np.abs(weight).max(1) / 127
        quants = g.const(np.rint(weight.T / scales), np.int8)
        return g.op("DynamicQuantizeMatMul", x, quants, g.const(scales), domain="com.microsoft")

    q, k, v = (project("x", t["w" + n]) if w.kind == "layer" else n for n in "qkv")
    q, k = (g.op("Add", g.op("Elu", x), g.const(1)) for x in (q, k))
    if w.kind == "bidirectional":
        q, v = (g.op("Transpose", heads(x), perm=[0, 2, 1, 3]) for x in (q, v))
        k = g.op("Transpose", heads(k), perm=[0, 2, 3, 1])
        top = g.op("MatMul", q, g.op("MatMul", k, v))
        bottom = g.op("MatMul", q, g.op("ReduceSum", k, g.const([3], np.int64)))
        out = g.op("Transpose", g.op("Div", top, g.op("Add", bottom, g.const(EPS))), perm=[0, 2, 1, 3])
    else:
        v = merge(g.op("Pad", heads(v), g.const([0] * 7 + [1], np.int64), g.const(1)))
        both, _ = g.op("LinearAttention", q, k, v, update_rule="linear", scale=1.0, **fused)
        top, bottom = g.op("Split", heads(both), g.const([w.head_dim, 1], np.int64), axis=3, outputs=2)
        out = merge(g.op("Div", top, g.op("Add", bottom, g.const(EPS))))
    if w.kind == "layer":
        out = project(out, t["wo"])
    return g.runner(packed, [out], threads)

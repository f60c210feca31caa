"""linattn, through its Python package."""

import json
import tempfile
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file
from workloads import Inputs, Run, Workload

import linattn


def prepare(w: Workload, t: Inputs, threads: int, quantize: str | None = None) -> Run:
    linattn.set_num_threads(threads)
    if w.kind == "layer":
        with tempfile.TemporaryDirectory() as folder:
            config = {"model_type": "linattn", "d_model": w.width, "n_heads": w.heads, "mode": "causal"}
            Path(folder, "config.json").write_text(json.dumps(config))
            save_file({f"{n}_proj.weight": t["w" + n] for n in "qkvo"}, f"{folder}/model.safetensors")
            model = linattn.load(folder, quantize=quantize)
        return lambda: model.forward(t["x"])
    q, k, v = t["q"], t["k"], t["v"]
    if "decay" not in t:
        mode: Any = w.kind
        return lambda: linattn.linear_attention(q, k, v, mode=mode)[0]
    if w.kind == "rwkv7":
        return lambda: linattn.dplr_attention(q, k, v, t["a"], t["b"], decay=t["decay"], scale=1, state=t["state"])[0]
    return lambda: linattn.gated_attention(q, k, v, decay=t["decay"], beta=t.get("beta"), state=t["state"])[0]

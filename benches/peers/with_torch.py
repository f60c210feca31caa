"""PyTorch: kornia's and transformers' own code where there is some, and otherwise the chunked form."""

import torch
import torch.nn.functional as F
from workloads import EPS, Array, Inputs, Run, Workload


def torch_causal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, chunk: int = 64) -> torch.Tensor:
    """Chunked normalised attention; a column of ones in v carries the normaliser."""
    b, t, h, _ = q.shape
    chunk = min(chunk, t)
    if t % chunk:
        q, k, v = (F.pad(x, (0, 0, 0, 0, 0, -t % chunk)) for x in (q, k, v))
        return torch_causal(q, k, v)[:, :t]
    q, k, v = (
        x.reshape(b, t // chunk, chunk, h, -1).permute(1, 0, 3, 2, 4)
        for x in (F.elu(q) + 1, F.elu(k) + 1, F.pad(v, (0, 1), value=1.0))
    )
    state = q.new_zeros(b, h, q.shape[-1], v.shape[-1])
    out = q.new_empty(b, t // chunk, chunk, h, v.shape[-1] - 1)
    for i, (qc, kc, vc) in enumerate(zip(q, k, v, strict=True)):
        o = qc @ state + (qc @ kc.mT).tril_() @ vc
        state += kc.mT @ vc
        out[:, i] = (o[..., :-1] / (o[..., -1:] + EPS)).transpose(1, 2)
    return out.reshape(b, t, h, -1)


def prepare(w: Workload, inputs: Inputs, threads: int) -> Run | None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    t = {n: torch.from_numpy(a) for n, a in inputs.items()}
    if w.kind == "layer":

        def layer() -> Array:
            q, k, v = (F.linear(t["x"], t[n]).unflatten(-1, (w.heads, -1)) for n in ("wq", "wk", "wv"))
            return F.linear(torch_causal(q, k, v).flatten(2), t["wo"]).numpy()

        return layer
    if w.kind == "causal":
        return lambda: torch_causal(t["q"], t["k"], t["v"]).numpy()
    if w.kind == "bidirectional":
        from kornia.feature.loftr.loftr_module.linear_attention import LinearAttention

        attend = LinearAttention(EPS)
        return lambda: attend(t["q"], t["k"], t["v"]).numpy()
    if w.kind == "gated_delta":
        from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

        rule = qwen.torch_chunk_gated_delta_rule if w.tokens > 1 else qwen.torch_recurrent_gated_delta_rule
        args = [t[n] for n in ("q", "k", "v", "decay", "beta")]
        return lambda: rule(*args, initial_state=t["state"], output_final_state=True)[0].numpy()
    return None

"""The operators of `fla.ops` (fla-core 0.6), for CPU tensors and without gradients.

q and k are [B, T, H, K], v and the output [B, T, H, V], and a state is float32 [N, H, K, V] for N sequences.
Each function returns the output and, if `output_final_state` is set, the state.

The `chunk_` and `fused_recurrent_` forms differ only in their arguments: the engine chooses how to compute.
So hints for fla's kernels, such as `chunk_size`, are passed over. Any other unsupported argument raises an error.
"""

from ._additive import (
    chunk_gla,
    chunk_linear_attn,
    chunk_retention,
    chunk_simple_gla,
    fused_recurrent_gla,
    fused_recurrent_linear_attn,
    fused_recurrent_retention,
    fused_recurrent_simple_gla,
)
from ._delta import (
    chunk_delta_rule,
    chunk_gated_delta_rule,
    fused_recurrent_delta_rule,
    fused_recurrent_gated_delta_rule,
)
from ._dplr import chunk_dplr_delta_rule, chunk_rwkv7, fused_recurrent_dplr_delta_rule, fused_recurrent_rwkv7
from ._kda import chunk_kda, fused_recurrent_kda

__all__ = [
    "chunk_delta_rule",
    "chunk_dplr_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_kda",
    "chunk_linear_attn",
    "chunk_retention",
    "chunk_rwkv7",
    "chunk_simple_gla",
    "fused_recurrent_delta_rule",
    "fused_recurrent_dplr_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_linear_attn",
    "fused_recurrent_retention",
    "fused_recurrent_rwkv7",
    "fused_recurrent_simple_gla",
]

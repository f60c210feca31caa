"""GGUF files with the shapes and storage types of published hybrids, and random weights.

Speed does not depend on what a model has learnt, and a file takes seconds to write: its blocks are
drawn from a small pool that ggml's own quantiser made.
"""

import ctypes
import functools
import importlib.resources
import itertools
import os
import string
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "linattn-scoreboard")
TAPS = 4
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}{% for call in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Qwen:
    layers: int
    width: int
    ffn: int  # of one expert, if there are experts
    heads: int
    kv_heads: int
    value_heads: int
    experts: int = 0
    tied: bool = True
    vocab: int = 248320


@dataclass(frozen=True)
class Granite:
    layers: int = 32
    width: int = 768
    ffn: int = 2048
    heads: int = 12
    kv_heads: int = 4
    softmax_layers: tuple[int, ...] = (10, 13, 17, 27)
    mamba_heads: int = 48
    mamba_head_dim: int = 32
    state: int = 128
    vocab: int = 100352


SHAPES: dict[str, Qwen | Granite] = {
    "qwen-0.8b": Qwen(24, 1024, 3584, 8, 2, 16),
    "qwen-2b": Qwen(24, 2048, 6144, 8, 2, 16),
    "qwen-4b": Qwen(32, 2560, 9216, 16, 4, 32),
    # Four of 35B-A3B's 40 layers and a tenth of its vocabulary, so that the head keeps its share.
    "qwen-a3b-tenth": Qwen(4, 2048, 512, 16, 2, 32, experts=256, tied=False, vocab=24832),
    "granite-350m": Granite(),
    # Little but Qwen3.5's vocabulary, so that the time of sampling stands out.
    "qwen-vocabulary": Qwen(1, 256, 256, 8, 2, 16),
}


@functools.cache
def pool(kind: Type, fan_in: int) -> NDArray[np.uint8]:
    """[blocks, bytes] of normal weights with variance 1 / fan_in."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    x = np.random.default_rng(fan_in).standard_normal((1024, 256), np.float32) / np.float32(fan_in**0.5)
    packed = np.empty((x.size // block, size), np.uint8)
    library = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or str(importlib.resources.files("llama_cpp") / "lib"))
    quantise = ctypes.CDLL(str(library / "libggml-base.so")).ggml_quantize_chunk
    pointer, long = ctypes.c_void_p, ctypes.c_int64
    quantise(kind.value, pointer(x.ctypes.data), pointer(packed.ctypes.data), long(0), long(1024), long(256), None)
    return packed.reshape(-1, size * max(1, 32 // block))


class File:
    def __init__(self, path: Path, architecture: str, storage: str) -> None:
        self.out, self.storage, self.rng = gguf.GGUFWriter(path, architecture), storage, np.random.default_rng(0)

    def type_of(self, name: str) -> Type:
        """The mix of types that llama.cpp's quantiser gives a file of this name."""
        if self.storage in ("bf16", "f16", "q8_0"):
            return Type[self.storage.upper()]
        if name in ("token_embd", "output"):
            return Type.Q6_K
        if self.storage != "q4_k_m":
            return Type[self.storage.upper()]
        _, layer, role = name.split(".")
        if role in ("ffn_down", "ffn_down_exps", "attn_v") and int(layer) // 4 % 2 == int(layer) % 2:
            return Type.Q6_K
        return Type.Q5_K if role == "attn_qkv" else Type.Q4_K

    def matrix(self, name: str, *shape: int) -> None:
        kind = self.type_of(name)
        blocks = pool(kind, shape[-1])
        drawn = self.rng.integers(len(blocks), size=np.prod(shape) // max(32, gguf.GGML_QUANT_SIZES[kind][0]))
        self.out.add_tensor(name + ".weight", blocks[drawn].reshape(*shape[:-1], -1), raw_dtype=kind)

    def floats(self, name: str, low: float, high: float, *shape: int) -> None:
        self.out.add_tensor(name, self.rng.uniform(low, high, shape).astype(np.float32))

    def norm(self, name: str, *shape: int) -> None:
        self.floats(name + ".weight", 0.8, 1.2, *shape)

    def mlp(self, at: str, suffix: str, width: int, ffn: int, *experts: int) -> None:
        self.matrix(f"{at}ffn_gate{suffix}", *experts, ffn, width)
        self.matrix(f"{at}ffn_up{suffix}", *experts, ffn, width)
        self.matrix(f"{at}ffn_down{suffix}", *experts, width, ffn)


def write_qwen(f: File, m: Qwen) -> None:
    keys, values, head = 16 * 128, m.value_heads * 128, 256
    f.out.add_head_count_kv(m.kv_heads)
    f.out.add_key_length(head)
    f.out.add_value_length(head)
    f.out.add_rope_dimension_count(64)
    f.out.add_rope_dimension_sections([11, 11, 10, 0])
    f.out.add_rope_freq_base(1e7)
    f.out.add_full_attention_interval(4)
    f.out.add_ssm_state_size(128)
    f.out.add_ssm_group_count(16)
    f.out.add_ssm_time_step_rank(m.value_heads)
    f.out.add_ssm_inner_size(values)
    if m.experts:
        f.out.add_expert_count(m.experts)
        f.out.add_expert_used_count(8)
        f.out.add_expert_feed_forward_length(m.ffn)
        f.out.add_expert_shared_feed_forward_length(m.ffn)
    if not m.tied:
        f.matrix("output", m.vocab, m.width)
    for layer in range(m.layers):
        at = f"blk.{layer}."
        f.norm(at + "attn_norm", m.width)
        f.norm(at + "post_attention_norm", m.width)
        if layer % 4 == 3:
            f.matrix(at + "attn_q", 2 * m.heads * head, m.width)
            f.matrix(at + "attn_k", m.kv_heads * head, m.width)
            f.matrix(at + "attn_v", m.kv_heads * head, m.width)
            f.matrix(at + "attn_output", m.width, m.heads * head)
            f.norm(at + "attn_q_norm", head)
            f.norm(at + "attn_k_norm", head)
        else:
            f.matrix(at + "attn_qkv", 2 * keys + values, m.width)
            f.matrix(at + "attn_gate", values, m.width)
            f.matrix(at + "ssm_beta", m.value_heads, m.width)
            f.matrix(at + "ssm_alpha", m.value_heads, m.width)
            f.matrix(at + "ssm_out", m.width, values)
            f.floats(at + "ssm_conv1d.weight", -0.8, 0.8, 2 * keys + values, TAPS)
            f.floats(at + "ssm_dt.bias", -4, -1, m.value_heads)
            f.floats(at + "ssm_a", -2, -0.05, m.value_heads)
            f.norm(at + "ssm_norm", 128)
        if m.experts:
            f.floats(at + "ffn_gate_inp.weight", -0.04, 0.04, m.experts, m.width)
            f.floats(at + "ffn_gate_inp_shexp.weight", -0.04, 0.04, m.width)
            f.mlp(at, "_exps", m.width, m.ffn, m.experts)
        f.mlp(at, "_shexp" if m.experts else "", m.width, m.ffn)


def write_granite(f: File, m: Granite) -> None:
    inner, head = m.mamba_heads * m.mamba_head_dim, m.width // m.heads
    channels = inner + 2 * m.state
    f.out.add_head_count_kv([m.kv_heads * (layer in m.softmax_layers) for layer in range(m.layers)])
    f.out.add_rope_dimension_count(head)
    f.out.add_rope_scaling_finetuned(False)
    f.out.add_attention_scale(1 / head)
    f.out.add_embedding_scale(12.0)
    f.out.add_residual_scale(0.25)
    f.out.add_logit_scale(3.0)
    f.out.add_ssm_state_size(m.state)
    f.out.add_ssm_group_count(1)
    f.out.add_ssm_time_step_rank(m.mamba_heads)
    f.out.add_ssm_inner_size(inner)
    for layer in range(m.layers):
        at = f"blk.{layer}."
        f.norm(at + "attn_norm", m.width)
        f.norm(at + "ffn_norm", m.width)
        if layer in m.softmax_layers:
            f.matrix(at + "attn_q", m.width, m.width)
            f.matrix(at + "attn_k", m.kv_heads * head, m.width)
            f.matrix(at + "attn_v", m.kv_heads * head, m.width)
            f.matrix(at + "attn_output", m.width, m.width)
        else:
            f.matrix(at + "ssm_in", inner + channels + m.mamba_heads, m.width)
            f.matrix(at + "ssm_out", m.width, inner)
            f.floats(at + "ssm_conv1d.weight", -0.8, 0.8, channels, TAPS)
            f.floats(at + "ssm_conv1d.bias", -0.1, 0.1, channels)
            f.floats(at + "ssm_dt.bias", -4, -1, m.mamba_heads)
            f.floats(at + "ssm_a", -2, -0.05, m.mamba_heads, 1)
            f.floats(at + "ssm_d", 0.5, 1.5, m.mamba_heads, 1)
            f.norm(at + "ssm_norm", 1, inner)
        f.mlp(at, "", m.width, m.ffn)


def write_tokenizer(out: gguf.GGUFWriter, vocab: int) -> None:
    """A byte of text is one token. The rest of the vocabulary is words of four letters that only the model writes."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    plain = [*map(chr, visible), *map(chr, range(256, 512 - len(visible))), "qq"]
    markers = ["<|im_start|>", "<|im_end|>"]
    words = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    plain += itertools.islice(words, vocab - len(plain) - len(markers))
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("qwen35")
    out.add_token_list(plain + markers)
    out.add_token_types([gguf.TokenType.NORMAL] * len(plain) + [gguf.TokenType.CONTROL] * len(markers))
    out.add_token_merges(["q q"])
    out.add_eos_token_id(vocab - 1)
    out.add_add_bos_token(False)
    out.add_chat_template(TEMPLATE)


def random_gguf(shape: str, storage: str, *, chat: bool = False) -> Path:
    """The path of the file, which is written on first use. `storage` is q4_k_m or a type's name, such as q8_0.

    It has a tokenizer and a template only with `chat`.
    """
    path, m = HOME / f"{shape}-{storage}{'-tools' * chat}.gguf", SHAPES[shape]
    if path.exists():
        return path
    HOME.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    architecture = "granitehybrid" if isinstance(m, Granite) else "qwen35moe" if m.experts else "qwen35"
    f = File(unfinished, architecture, storage)
    if chat:
        write_tokenizer(f.out, m.vocab)
    else:
        f.out.add_tokenizer_model("none")
    f.out.add_vocab_size(m.vocab)
    f.out.add_context_length(262144)
    f.out.add_block_count(m.layers)
    f.out.add_embedding_length(m.width)
    f.out.add_feed_forward_length(m.ffn)
    f.out.add_head_count(m.heads)
    f.out.add_layer_norm_rms_eps(1e-6)
    f.out.add_ssm_conv_kernel(TAPS)
    f.matrix("token_embd", m.vocab, m.width)
    f.norm("output_norm", m.width)
    if isinstance(m, Granite):
        write_granite(f, m)
    else:
        write_qwen(f, m)
    f.out.write_header_to_file()
    f.out.write_kv_data_to_file()
    f.out.write_tensors_to_file()
    f.out.close()
    return unfinished.rename(path)

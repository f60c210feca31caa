"""GGUF files with the shapes and storage types of published hybrids, and random weights.

Speed does not depend on what a model has learnt, and a file takes seconds to write.
"""

import itertools
import os
import string
from pathlib import Path

import gguf
from gguf_file import File
from shapes import FalconH1, Granite, KimiLinear, Lfm2, Mamba, Qwen, Rwkv7, Shape

HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "linattn-scoreboard")
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}{% for call in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# fmt: off
SHAPES: dict[str, Shape] = {
    "qwen-0.8b": Qwen(layers=24, width=1024, ffn=3584, heads=8, kv_heads=2, value_heads=16),
    "qwen-2b": Qwen(layers=24, width=2048, ffn=6144, heads=8, kv_heads=2, value_heads=16),
    "qwen-4b": Qwen(layers=32, width=2560, ffn=9216, heads=16, kv_heads=4, value_heads=32),
    "qwen-0.8b-draft": Qwen(layers=25, drafts=True, width=1024, ffn=3584, heads=8, kv_heads=2, value_heads=16),
    "qwen-4b-draft": Qwen(layers=33, drafts=True, width=2560, ffn=9216, heads=16, kv_heads=4, value_heads=32),
    # Four of 35B-A3B's 40 layers and a tenth of its vocabulary, so that the head keeps its share.
    "qwen-a3b-tenth": Qwen(architecture="qwen35moe", layers=4, width=2048, ffn=512, heads=16, kv_heads=2,
                           value_heads=32, experts=256, tied=False, vocab=24832),
    "granite-350m": Granite(layers=32, width=768, ffn=2048, heads=12, kv_heads=4, softmax_layers=(10, 13, 17, 27),
                            mamba_heads=48, mamba_head_dim=32, state=128, vocab=100352),
    "lfm2-1.2b": Lfm2(layers=16, width=2048, ffn=8192, heads=32, kv_heads=8, softmax_layers=(2, 5, 8, 10, 12, 14),
                      vocab=65536),
    "falcon-h1-1.5b": FalconH1(layers=24, width=2048, ffn=4608, heads=8, kv_heads=2,
                               mamba_heads=48, mamba_head_dim=64, state=256, vocab=65537),
    # Four of 48B-A3B's 27 layers, and that share of its vocabulary.
    "kimi-linear-slice": KimiLinear(layers=4, width=2304, ffn=9216, heads=32, experts=256, expert_ffn=1024,
                                    vocab=24576),
    "mamba-790m": Mamba(layers=48, width=1536, vocab=50280),
    "rwkv7-1.5b": Rwkv7(layers=24, width=2048, ffn=8192, ranks=(96, 96, 64, 256), vocab=65536),
    # Little but Qwen3.5's vocabulary, so that the time of sampling stands out.
    "qwen-vocabulary": Qwen(layers=1, width=256, ffn=256, heads=8, kv_heads=2, value_heads=16),
}
# fmt: on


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
    f = File(unfinished, m.architecture, storage)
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
    f.matrix("token_embd", m.vocab, m.width)
    f.norm(m.final_norm, m.width)
    if not m.tied:
        f.matrix("output", m.vocab, m.width)
    m.write(f)
    f.out.write_header_to_file()
    f.out.write_kv_data_to_file()
    f.out.write_tensors_to_file()
    f.out.close()
    return unfinished.rename(path)

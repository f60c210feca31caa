"""A tiny model that says a script whatever it is asked, so that tests of replies are exact.

Each piece of the script is a token of its own, and the model's head maps each token to the next. A prompt has a token
for each byte or marker. The script begins after any token that is not its own.
"""

import itertools
import json
import re

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MARKERS = r"</?think>|<\|\w+\|>"
FOREVER = "~"  # In a script, it repeats until the server closes the thinking.
END = "<|end|>"

# A call of `weather` in each format, which is also what a template shows of that format.
CALLS = {
    "tags": "<tool_call>\n<function=weather>\n<parameter=city>\nRome\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
    "</function>\n</tool_call>",
    "object": '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome", "days": 3}}\n</tool_call>',
    "glm": "<tool_call>weather<arg_key>city</arg_key><arg_value>Rome</arg_value>"
    "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>",
    "ling": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Rome</arg_value>"
    "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
    "nemotron": '<TOOLCALL>[{"name": "weather", "arguments": {"city": "Rome", "days": 3}}]</TOOLCALL>',
    "jamba": '<tool_calls>[\n    {"name": "weather", "arguments": {"city": "Rome", "days": 3}}\n]</tool_calls>',
    "lfm": "<|tool_call_start|>[weather(city='Rome', days=3)]<|tool_call_end|>",
    "olmo": '<function_calls>weather(city="Rome", days=3)</function_calls>',
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
    '{"city": "Rome", "days": 3}<|tool_call_end|><|tool_calls_section_end|>',
}

# Like Qwen's, it takes only a first system message, and keeps only the thinking since the user last spoke.
TEMPLATE = """{# CALL #}
{% if reasoning_effort is defined and reasoning_effort not in ("low", "xhigh") %}{{ raise_exception("No") }}{% endif %}
{% if tools is iterable %}<|turn|>tools: {{ tools | tojson }}<|end|>{% endif %}
{% set ns = namespace(asked=0) %}
{% for message in messages %}{% if message.role == "user" %}{% set ns.asked = loop.index %}{% endif %}{% endfor %}
{% for message in messages %}
{% if message.role == "system" and not loop.first %}{{ raise_exception("Too late.") }}{% endif %}
<|turn|>{{ message.role }}{{ reasoning_effort }}:
{% if message.reasoning_content and loop.index > ns.asked %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}
{%- for call in message.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant:
{% if THINKS %}<think>{% if enable_thinking is false %}</think>{% endif %}{% endif %}{% endif %}"""


def cut(script):
    """Into markers, and pieces that are all different and longer than the prompt's tokens where they can be."""
    pieces = []
    for part in filter(None, re.split(f"({MARKERS}|{FOREVER})", script)):
        while part:
            size = len(part) if re.fullmatch(MARKERS, part) else 4
            while size < len(part) and (part[:size] in pieces or len(part) - size < 3):
                size += 1
            pieces.append(part[:size])
            part = part[size:]
    assert len(set(pieces)) == len(pieces), f"a piece comes twice: {pieces}"
    return pieces


def speaker(folder, script, call_format="tags", thinks=None):
    """Where a grammar rules its next piece out, it prefers to end, then to close a value, and avoids white space."""
    pieces, thinks = cut(script), "</think>" in script if thinks is None else thinks
    markers = sorted({"<|turn|>", END, "<think>", "</think>", *re.findall(MARKERS, script + CALLS[call_format])})
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelt = {text: as_bytes.pre_tokenize_str(text)[0][0] for text in [*pieces, *map(chr, range(128))]}
    words = dict.fromkeys([*sorted(as_bytes.alphabet()), *(spelt[piece] for piece in pieces if piece not in markers)])
    tokenizer = Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = as_bytes, decoders.ByteLevel()
    tokenizer.add_special_tokens(markers)

    def id_of(text):
        return tokenizer.token_to_id(text if text in markers else spelt[text])

    ids, vocab, width = [id_of(piece) for piece in [*pieces, END]], tokenizer.get_vocab_size(), 128
    # Column 0 is on for every token, and column 1 for those that are not the script's. The norm changes nothing.
    embeddings, head = np.zeros((2, vocab, width), np.float32)
    embeddings[:, :2], head[ids[0], 1] = 1, 40
    for text, leaning in (([END], 20), ('"]})', 4), ("<0", 2), (" \t\r\n", -2)):
        head[[id_of(token) for token in text], 0] = leaning
    for column, (token, following) in enumerate(itertools.pairwise(ids), 2):
        embeddings[token, [1, column]] = 0, 1
        head[token if token == id_of(FOREVER) else following, column] = 40
    modules = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    weights = {f"model.layers.0.{name}": np.zeros((width, width), np.float32) for name in modules}
    for norm in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        weights[f"model.{norm}"] = np.full(width, (2 / width) ** 0.5, np.float32)
    weights |= {"model.embed_tokens": embeddings, "lm_head": head}

    folder.mkdir()
    save_file({f"{name}.weight": tensor for name, tensor in weights.items()}, folder / "model.safetensors")
    sizes = {"vocab_size": vocab, "hidden_size": width, "intermediate_size": width, "num_attention_heads": 2}
    config = {"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 16384, **sizes}
    (folder / "config.json").write_text(json.dumps(config | {"bos_token_id": None, "eos_token_id": id_of(END)}))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    template = TEMPLATE.replace("CALL", CALLS[call_format]).replace("THINKS", str(thinks))
    (folder / "chat_template.jinja").write_text(template)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


QUESTION, THOUGHT = [{"role": "user", "content": "Is it cold in Rome?"}], "Let me see.\n</think>\n\n"
PLACE, ROME = record(city={"type": "string"}, days={"type": "integer"}), {"city": "Rome", "days": 3}
VERDICT = record(cold={"type": "boolean"}, sky={"type": "string", "enum": ["clear", "grey"]})

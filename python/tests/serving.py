"""Starts `linattn serve` on this machine, with models whose replies are known."""

import contextlib
import http.client
import json
import os
import re
import resource
import shutil
import subprocess
import sysconfig
import time
from pathlib import Path

import anthropic
import numpy as np
import openai
import pytest
from safetensors.numpy import save_file
from support import ROOT
from tokenizers import Tokenizer

# That of the wheel, unless another is named.
PROGRAM = ROOT / os.environ.get("LINATTN_PROGRAM", Path(sysconfig.get_path("scripts"), "linattn"))
needs_program = pytest.mark.skipif(not PROGRAM.exists(), reason=f"there is no {PROGRAM}: install the package")
LOG_LINE = re.compile(r"\S+Z +INFO (path=.*)")

TEMPLATE = """{% if tools %}<s>tools: {{ tools | tojson }}</s>{% endif %}
{% for message in messages %}
<s>{{ message.role }}: {{ message.content.split('</think>')[-1] }}
{%- for call in message.tool_calls %}{{ call.function.arguments.city }}{% endfor %}</s>
{% endfor %}
<s>assistant: {% if thinks and enable_thinking is not false %}<think>{% endif %}"""


def talker(folder):
    """The built-in model, with markers and a chat template."""
    shutil.copytree(ROOT / "models/kjv-bytes", folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def reciter(folder, pieces):
    """A model that answers `<think>` with these pieces, each one token, and then ends."""
    talker(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", *pieces])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{% set thinks = true %}" + TEMPLATE)
    vocab, width = 259 + len(pieces), 32
    embeddings, head = np.zeros((2, vocab, width), np.float32)
    embeddings[:258, -1] = 1
    for step, following in enumerate([*range(259, vocab), 257]):
        embeddings[258 + step, step], head[following, step] = 1, 20
    modules = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    weights = {f"model.layers.0.{name}.weight": np.zeros((width, width), np.float32) for name in modules}
    for norm in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        weights[f"model.{norm}.weight"] = np.ones(width, np.float32)
    save_file(weights | {"model.embed_tokens.weight": embeddings, "lm_head.weight": head}, folder / "model.safetensors")
    sizes = {"vocab_size": vocab, "hidden_size": width, "intermediate_size": width, "num_attention_heads": 2}
    config = {"model_type": "llama", "num_hidden_layers": 1, "eos_token_id": 257, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@contextlib.contextmanager
def serving(model, *flags, api_key="none", limits=()):
    """OpenAI's client, which also has the server's `process` and `port`, and Anthropic's client."""
    command = [PROGRAM, "serve", model, "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, umask=0o022) as process:
        try:
            banner = process.stderr.readline()
            found = re.search(r"(http://127\.0\.0\.1:(\d+))/v1", banner)
            assert found, banner
            for kind, limit in limits:
                resource.prlimit(process.pid, kind, (limit, limit))
            options = {"api_key": api_key, "max_retries": 0, "timeout": 120}
            ours, theirs = (package.DefaultHttpxClient(trust_env=False) for package in (openai, anthropic))
            with (
                openai.OpenAI(base_url=found[0], http_client=ours, **options) as client,
                anthropic.Anthropic(base_url=found[1], http_client=theirs, **options) as client.anthropic,
            ):
                client.process, client.port = process, int(found[2])
                yield client
            process.terminate()
            assert [line for line in process.stderr if not LOG_LINE.match(line)] == []
            assert process.wait(60) == 0
        finally:
            process.kill()


def checked(kind, response):
    """The clients accept any shape, so this holds a response to the published one."""
    return kind.model_validate(response.to_dict())


def send(client, path, body=None, headers=None, method=None):
    connection = http.client.HTTPConnection("127.0.0.1", client.port, timeout=120)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
    return connection


def fetch(client, *request, **options):
    with contextlib.closing(send(client, *request, **options)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def wait_for(client, **gauges):
    for _ in range(3000):
        if all(f"linattn_jobs_{name} {count}\n" in fetch(client, "/metrics")[1] for name, count in gauges.items()):
            return
        time.sleep(0.01)
    pytest.fail(f"the server never had {gauges}")

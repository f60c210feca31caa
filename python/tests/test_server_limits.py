"""Who gets into the server, and that no client can end it or take it from the others."""

import contextlib
import json
import os
import random
import resource
import socket
import subprocess
import sys

import pytest
from serving import PROGRAM, fetch, needs_program, send, serving, talker, wait_for
from speaker import QUESTION, speaker

pytestmark = [needs_program, pytest.mark.skipif(sys.platform != "linux", reason="it sets limits with prlimit")]

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT, ENDLESS = {"prompt": "And", "max_tokens": 2}, {"prompt": "And", "max_tokens": 30000, "temperature": 0}
MEMORY = [(resource.RLIMIT_DATA, 1 << 30)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return talker(tmp_path_factory.mktemp("limits") / "talker")


@pytest.mark.parametrize(
    ("flags", "key", "words"),
    [
        ([], os.fsdecode(b"schl\xfcssel"), "not UTF-8"),
        ([], "key\n", "control character"),
        (["--host", "0.0.0.0"], None, "needs a key"),
        (["--allow-origin", "*"], None, "every web page"),
    ],
)
def test_it_does_not_start_open_by_accident(flags, key, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:  # So it could not listen even if it tried.
        command = [PROGRAM, "serve", "--port", str(taken.getsockname()[1]), *flags]
        done = subprocess.run(command, env={"LINATTN_API_KEY": key} if key else {}, capture_output=True, text=True)
    assert done.returncode == 1 and words in done.stderr


def test_only_named_pages_and_hosts_get_in(folder):
    page = "http://localhost:3000"
    with serving(folder, "--allow-origin", page + "/", "--allow-host", "models") as client:
        for name, value, status in [
            *[("Host", host, 200) for host in ("localhost:1", "[::1]:1", "Models")],
            *[("Host", host, 403) for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com")],
            *[("Origin", origin, 403) for origin in ("null", page + "1", "https://example.com")],
        ]:
            assert fetch(client, COMPLETIONS, SHORT, {name: value})[0] == status, value
        asked = {"Origin": page, "Access-Control-Request-Headers": "authorization"}
        for body, method in ((None, "OPTIONS"), (SHORT, "POST")):
            with contextlib.closing(send(client, COMPLETIONS, body, asked, method)) as connection:
                response = connection.getresponse()
                assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (200, page)


def test_snapshots_are_private_and_unfinished_ones_are_removed(folder, tmp_path):
    cache = tmp_path / "cache"
    with serving(folder, "--cache-dir", cache) as client:
        assert fetch(client, COMPLETIONS, {"prompt": "And he said. " * 9})[0] == 200
    files = list(cache.iterdir())
    assert files and all(path.stat().st_mode & 0o077 == 0 for path in [cache, *files])
    (cache / ".linattn-abcdef").write_bytes(b"linattn-snapshot 1\n")
    files[0].chmod(0o644)
    with serving(folder, "--cache-dir", cache):
        assert sorted(cache.iterdir()) == sorted(files) and files[0].stat().st_mode & 0o077 == 0


def test_silent_clients_block_neither_others_nor_a_shutdown(folder):
    with contextlib.ExitStack() as silent, serving(folder, limits=[(resource.RLIMIT_NOFILE, 40)]) as client:
        for at in range(60):
            connection = silent.enter_context(socket.create_connection(("127.0.0.1", client.port)))
            connection.sendall(
                [b"", b"POST /v1/compl", b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"][at % 3]
            )
        assert fetch(client, COMPLETIONS, SHORT)[0] == 200


def test_a_short_request_overtakes_long_ones(folder):
    with serving(folder, "--streams", 2) as client:
        long = send(client, "/v1/embeddings", {"input": [[65] * 30000] * 10})
        wait_for(client, running=1)
        assert fetch(client, "/v1/embeddings", {"input": "cat"})[0] == 200
        assert "linattn_jobs_running 1\n" in fetch(client, "/metrics")[1]
        long.close()
        wait_for(client, running=0)
        many = send(client, COMPLETIONS, ENDLESS | {"max_tokens": 200, "n": 128})
        wait_for(client, running=2)
        assert fetch(client, COMPLETIONS, SHORT)[0] == 200
        assert "linattn_jobs_waiting 0\n" not in fetch(client, "/metrics")[1]
        many.close()


def test_a_stream_that_waits_is_kept_alive(folder):
    with serving(folder, "--streams", 1, "--context", 10**7) as client:
        first = send(client, COMPLETIONS, ENDLESS | {"max_tokens": 10**7})
        wait_for(client, running=1)
        waiting = [send(client, path, {"messages": QUESTION, "stream": True}) for path in (CHAT, "/v1/messages")]
        assert [each.getresponse().readline() for each in waiting] == [b": keep-alive\n", b"event: ping\n"]
        for connection in (first, *waiting):
            connection.close()


def test_a_request_that_would_take_too_much_memory_is_refused(folder):
    with serving(folder, limits=MEMORY) as client:
        for path, body, words in [
            (COMPLETIONS, {"prompt": [65] * 2000, "echo": True, "logprobs": 20, "n": 128}, "logprobs"),
            (
                CHAT,
                {"messages": QUESTION, "logprobs": True, "top_logprobs": 20, "n": 9, "max_tokens": 9999},
                "logprobs",
            ),
            (CHAT, {"messages": [[]] * 10**6}, "commas and brackets"),
        ]:
            status, text = fetch(client, path, body)
            assert status in (400, 413) and words in text


def generated_schema(rng):
    """Small as JSON, and perhaps huge once it is compiled."""
    size = rng.choice([3, 40, 450, 5000])

    def reference(at):
        return {"$ref": f"#/$defs/d{at}"}

    def part(at):
        following, some = reference(at + 1), reference(rng.randrange(size))
        return [
            following,
            {"anyOf": [following, following, {"const": at}]},
            {"allOf": [following, {"anyOf": [{"minimum": at}, {"maxLength": at}]}]},
            {"type": "object", "properties": {"a": following, "b": some}, "required": ["a"]},
            {"type": "array", "items": following, "maxItems": size},
            following | {"properties": {"a": following, "b": following}},
            {"oneOf": [some, {"type": "string", "pattern": f"^(a|b)*a(a|b){{{size}}}$"}]},
        ][kind if is_uniform else rng.randrange(7)]

    kind, is_uniform = rng.randrange(7), rng.random() < 0.7
    last = rng.choice([{"type": "boolean"}, reference(0), {"type": "array", "minItems": 10 ** rng.randrange(12)}])
    return reference(0) | {"$defs": {f"d{at}": part(at) for at in range(size)} | {f"d{size}": last}}


def test_no_schema_ends_the_server(tmp_path):
    rng, statuses = random.Random(1), set()
    with serving(speaker(tmp_path / "model", "Yes."), "--threads", 1, limits=MEMORY) as client:
        for _ in range(60):
            schema = generated_schema(rng)
            as_format = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
            parameters = {"properties": {"a": {"$ref": schema["$ref"]}}, "$defs": schema["$defs"]}
            as_tool = {"tools": [{"name": "f", "parameters": parameters}], "tool_choice": "required"}
            statuses.add(
                fetch(
                    client, CHAT, {"messages": QUESTION, "max_tokens": 4} | rng.choice([as_format, as_format, as_tool])
                )[0]
            )
    assert statuses - {413} == {200, 400}


GROWTH = [
    *[
        "x ~ x",
        "x + x",
        "x * 2",
        "[x, x]",
        "[x]",
        "{'a': x, 'b': x}",
        "[x, x] | join",
        "x | replace('a', x)",
        "x | list",
    ],
    *[
        "x | tojson(indent=60)",
        "x | string",
        "x.join(x)",
        "x | indent(99999999, true)",
        "x[:]",
        "twice(x)",
        "'a' * 99999999",
    ],
    *[
        "namespace(a=x)",
        "ns",
        "'%999999999s' | format(x)",
        "[x, x] | map('replace', '', x) | list",
        "x | batch(999999999, x)",
    ],
]


def test_no_template_ends_the_server(tmp_path):
    rng, folder = random.Random(1), speaker(tmp_path / "model", "Yes.")
    steps = GROWTH + [f"({rng.choice(GROWTH)})".join(rng.choice(GROWTH).rsplit("x", 1)) for _ in range(15)]
    body = "".join(f"{{% if step == {at} %}}{{% set ns.x = {step} %}}{{% endif %}}" for at, step in enumerate(steps))
    start = "{% macro twice(x) %}{{ x }}{{ x }}{% endmacro %}{% set ns = namespace(x=first) %}"
    loop = f"{{% for _ in range(3000) %}}{{% set x = ns.x %}}{body}{{% endfor %}}"
    (folder / "chat_template.jinja").write_text(start + loop + "{{ ns.x | string | length }}")
    with serving(folder, "--threads", 1, limits=MEMORY) as client:
        for at, step in enumerate(steps):
            variables = {"step": at, "first": rng.choice(["a\na", ["a\n" * 999]])}
            status, text = fetch(
                client, CHAT, {"messages": QUESTION, "max_tokens": 1, "chat_template_kwargs": variables}
            )
            assert status == 200 or "chat template failed" in json.loads(text)["error"]["message"], step

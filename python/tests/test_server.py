"""`linattn serve`, through OpenAI's own client."""

import json
import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from serving import PROGRAM, checked, fetch, needs_program, reciter, send, serving, talker, wait_for
from support import ROOT, assert_close

import linattn

pytestmark = needs_program

VERSE = "In the beginning God created the heaven and the earth. "
HELLO = [{"role": "user", "content": VERSE}]
ENDLESS = {"model": "m", "prompt": "And", "max_tokens": 30000, "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return talker(tmp_path_factory.mktemp("serve") / "talker")


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder, "--context", 4000) as client:
        yield client


def test_a_chat_is_the_library_s_whole_and_streamed(client, folder):
    options = {
        "model": "m",
        "messages": HELLO,
        "max_tokens": 20,
        "seed": 5,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = checked(ChatCompletion, client.chat.completions.create(**options))
    expected = [linattn.load(folder).complete([HELLO], max_tokens=20, seed=seed, logprobs=2)[0] for seed in (5, 6)]
    assert [choice.message.content for choice in whole.choices] == [own.text for own in expected]
    assert [token.logprob for token in whole.choices[1].logprobs.content] == pytest.approx(expected[1].logprobs)
    assert whole.usage.total_tokens == expected[0].prompt_tokens + sum(len(own.ids) for own in expected)

    stream = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    *chunks, last = (checked(ChatCompletionChunk, chunk) for chunk in stream)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.delta.content or "" for piece in own) == choice.message.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)


def test_completions_take_ids_stops_and_echo(client, folder):
    lm, create = linattn.load(folder), client.completions.create
    text = lm.generate(VERSE, temperature=0, max_tokens=16)
    both = checked(Completion, create(model="m", prompt=[lm.encode(VERSE)] * 2, temperature=0, stop=text[7:11]))
    assert [(own.text, own.finish_reason) for own in both.choices] == [(text[: text.index(text[7:11])], "stop")] * 2

    [echoed] = create(model="m", prompt=VERSE * 2, max_tokens=0, echo=True, logprobs=1).choices
    assert echoed.text == VERSE * 2 and echoed.logprobs.token_logprobs[0] is None
    assert_close(echoed.logprobs.token_logprobs[1:], lm.log_likelihoods(lm.encode(VERSE * 2))[1:])
    assert echoed.logprobs.text_offset[-1] == len(echoed.text) - len(echoed.logprobs.tokens[-1])
    chunks = create(model="m", prompt=VERSE, temperature=0, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == VERSE + text


def test_embeddings_models_and_metrics(client, folder):
    texts = ["Amen.", VERSE * 9]
    expected = linattn.load(folder).embed(texts)
    for options in ({}, {"encoding_format": "float"}):
        response = checked(CreateEmbeddingResponse, client.embeddings.create(model="m", input=texts, **options))
        assert_close([item.embedding for item in response.data], expected / np.linalg.norm(expected, axis=1)[:, None])
    assert [model.id for model in client.models.list()] == [client.models.retrieve("talker").id]
    assert fetch(client, "/health")[0] == 200
    assert 'linattn_responses_total{status="200"}' in fetch(client, "/metrics")[1]


def test_a_response_format_is_enforced(client):
    fields = {"tribe": {"enum": ["Levi", "Dan"]}, "sons": {"type": "integer", "minimum": 1, "maximum": 12}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "tribe", "schema": schema}}
    for choice in client.chat.completions.create(model="m", messages=HELLO, response_format=wanted, n=4).choices:
        answer = json.loads(choice.message.content)
        assert answer["tribe"] in ("Levi", "Dan") and 1 <= answer["sons"] <= 12 and choice.finish_reason == "stop"
    with pytest.raises(openai.BadRequestError, match="stop string"):
        client.chat.completions.create(model="m", messages=HELLO, response_format=wanted, stop="\n")
    wanted["json_schema"]["schema"] = {"$ref": f"http://127.0.0.1:{client.port}/health"}
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        client.chat.completions.create(model="m", messages=HELLO, response_format=wanted)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/completions", "{", 400, "not a JSON object"),
        ("/v1/completions", {"prompt": [9999]}, 400, "vocabulary"),
        ("/v1/completions", {"prompt": "a", "temperature": "hot"}, 400, '"param":"temperature"'),
        ("/v1/completions", {"prompt": "a", "top_p": 2}, 400, "top-p"),
        ("/v1/completions", {"prompt": ["a"] * 100, "n": 100}, 400, "queue holds"),
        ("/v1/completions", {"prompt": "a" * 4000}, 400, "context_length_exceeded"),
        ("/v1/chat/completions", {"messages": []}, 400, "at least one"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "text"),
        ("/v1/chat/completions", {"messages": HELLO, "tool_choice": "required"}, 400, "no tools"),
        ("/v1/embeddings", {"input": []}, 400, "empty"),
        ("/v1/embeddings", None, 405, "method"),
        ("/v1/files", None, 404, "route"),
    ],
)
def test_a_bad_request_gets_openai_s_error(client, path, body, status, words):
    got, text = fetch(client, path, body)
    assert (got, list(json.loads(text)["error"])) == (status, ["message", "type", "param", "code"]) and words in text


def test_a_large_body_is_refused_unread(client):
    assert fetch(client, "/v1/completions", "", {"Content-Length": str(2**30)})[0] == 413


def test_the_key_guards_all_but_health(folder):
    with serving(folder, "--api-key", "open sesame", api_key="open sesame") as client:
        assert client.models.list().data
        assert [fetch(client, path)[0] for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="open").completions.create(model="m", prompt="a")


def test_a_client_that_leaves_frees_its_place_and_a_slow_one_holds_up_nobody(folder):
    with serving(folder, "--streams", 2, "--queue", 1) as client:
        unread = send(client, "/v1/completions", ENDLESS | {"stream": True, "logprobs": 10})
        assert client.completions.create(model="m", prompt="a").choices
        waiting = [send(client, "/v1/completions", ENDLESS) for _ in range(2)]
        wait_for(client, running=2, waiting=1)
        assert fetch(client, "/v1/completions", {"prompt": "a"})[0] == 503
        for connection in (unread, *waiting):
            connection.close()
        wait_for(client, running=0, waiting=0)
        assert "linattn_generated_tokens_total 30" not in fetch(client, "/metrics")[1]


def test_sigterm_lets_a_request_finish(folder):
    with serving(folder) as client:
        chunks = client.completions.create(**ENDLESS | {"max_tokens": 2000}, stream=True)
        next(chunks)
        client.process.terminate()
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert client.process.wait(60) == 0


def ask(client, messages):
    response = client.chat.completions.create(model="m", messages=messages, max_tokens=60, temperature=0)
    return response.choices[0].message.content, response.usage


def test_the_next_turn_is_cached_across_a_restart_and_damage_is_a_miss(folder, tmp_path):
    with serving(folder, "--cache-dir", tmp_path) as client:
        reply, first = ask(client, HELLO)
        turn = [*HELLO, {"role": "assistant", "content": reply}, {"role": "user", "content": "And then?"}]
        expected, second = ask(client, turn)
        assert first.prompt_tokens_details.cached_tokens == 0
        assert second.prompt_tokens_details.cached_tokens >= first.total_tokens - 16
    for is_damaged in (False, True):
        with serving(folder, "--cache-dir", tmp_path) as client:
            reply, usage = ask(client, turn)
        assert reply == expected
        cached = usage.prompt_tokens_details.cached_tokens
        assert cached == 0 if is_damaged else cached > usage.prompt_tokens - 32
        for index, path in enumerate(tmp_path.iterdir()):
            data = path.read_bytes()
            path.write_bytes(data[:-999] + bytes([data[-999] ^ 1]) + data[-998:] if index % 2 else data[:99])


def test_a_snapshot_of_version_1_still_opens(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/snapshots-v1", tmp_path / "cache")
    with serving(
        reciter(tmp_path / "reciter", ["x"]), "--cache-dir", tmp_path / "cache", "--backend", "scalar"
    ) as client:
        usage = client.completions.create(model="m", prompt=list(range(17)), max_tokens=0).usage
    assert usage.prompt_tokens_details.cached_tokens == 16


def test_the_terminal_chat_remembers_and_forgets(folder):
    typed = "Who?\nWhen?\n/undo\nWhy\\\nso?\n"
    printed = subprocess.check_output(
        [PROGRAM, "chat", folder, "--greedy", "--max-tokens", "9"], input=typed, text=True
    )
    lm, first = linattn.load(folder), [{"role": "user", "content": "Who?"}]
    replies = [lm.generate(first, temperature=0, max_tokens=9)]
    for text in ("When?", "Why\nso?"):
        turn = [*first, {"role": "assistant", "content": replies[0]}, {"role": "user", "content": text}]
        replies.append(lm.generate(turn, temperature=0, max_tokens=9))
    assert printed == "".join(reply + "\n" for reply in replies)


def test_a_mix_of_requests_gives_no_wrong_answer_in_level_memory(folder):
    """LINATTN_SOAK sets the number of requests."""
    count, lm = int(os.environ.get("LINATTN_SOAK", 1000)), linattn.load(folder)
    prompts = [f"{VERSE * (index % 4)}{index}. And" for index in range(200)]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    texts, replies = (lm.generate(given, seed=1, max_tokens=8) for given in (prompts, chats))
    vectors = lm.embed(prompts)

    def request(seed):
        kind, index = seed % 6, random.Random(seed).randrange(len(prompts))
        given = {0: {"prompt": prompts[index]}, 2: {"input": prompts[index]}}.get(kind, {"messages": chats[index]})
        options = {"seed": 1, "max_tokens": 8, **given}
        if kind == 0:
            assert json.loads(fetch(client, "/v1/completions", options)[1])["choices"][0]["text"] == texts[index]
        elif kind == 1:
            lines = fetch(client, "/v1/chat/completions", options | {"stream": True})[1].split("\n\n")[:-2]
            assert (
                "".join(json.loads(line[6:])["choices"][0]["delta"].get("content", "") for line in lines)
                == replies[index]
            )
        elif kind == 2:
            [item] = json.loads(fetch(client, "/v1/embeddings", options)[1])["data"]
            assert_close(item["embedding"], vectors[index] / np.linalg.norm(vectors[index]))
        elif kind == 3:
            assert fetch(client, "/v1/chat/completions", json.dumps(options)[: index % 60])[0] == 400
        else:
            connection = send(client, "/v1/completions", ENDLESS | {"stream": kind == 4})
            if kind == 4:
                connection.getresponse().read(500)
            connection.close()

    with serving(folder, "--cache-size", 4) as client, ThreadPoolExecutor(24) as pool:
        resident = []
        for part in np.array_split(np.arange(count), 4):
            list(pool.map(request, part.tolist()))
            wait_for(client, running=0, waiting=0)
            pages = Path(f"/proc/{client.process.pid}/statm")
            resident += [int(pages.read_text().split()[1]) * 4096 / 1e6] if pages.exists() else []
    print("resident MB after each quarter:", resident)
    assert max(resident, default=0) <= min(resident, default=0) + 16

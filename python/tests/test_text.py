import json
import math
import multiprocessing
import shutil

import pytest
from support import run_python
from tokenizers import Tokenizer, processors
from transformers import PreTrainedTokenizerFast

import linattn

DOCUMENTS = ["In the beginning", "é", "a longer line, " * 30]


@pytest.fixture
def model(language_folder):
    return linattn.load(language_folder)


def test_encode_and_decode(model):
    ids = model.encode("né")
    assert (len(ids), ids[0], model.decode(ids[1:])) == (4, 256, "né")
    with pytest.raises(ValueError, match="position 1"):
        model.decode([1, 258])


def test_encode_without_the_start_and_with_markers(model):
    assert model.encode("a</s>", start=False, special=True) == [model.encode("a")[1], 257]
    assert model.decode(model.encode("a</s>", start=False)) == "a</s>"


@pytest.mark.parametrize("template", [None, "<s> $A", "</s> <s> $A"])
def test_a_document_starts_as_it_does_in_transformers(template, language_folder, tmp_path):
    folder = shutil.copytree(language_folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"bos_token_id": 1, "eos_token_id": 2}))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(template, None, [("<s>", 256), ("</s>", 257)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    model, theirs = linattn.load(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    assert model.encode("And né") == theirs("And né").input_ids
    assert (model.start_token_ids, model.end_token_ids) == (theirs("").input_ids, [257])


def test_text_with_nul_is_refused(model):
    text = "And".encode("utf-16-le").decode()
    for call in (lambda: model.score([text]), lambda: model.read(text), lambda: model.generate(text)):
        with pytest.raises(ValueError, match="UTF-16"):
            call()


def test_scores_are_sums_of_log_likelihoods(model):
    for document, score in zip(DOCUMENTS, model.score(iter(DOCUMENTS)), strict=True):
        expected, size = float(model.log_likelihoods(model.encode(document)).sum()), len(document.encode())
        assert (score.tokens, score.bytes) == (size, size)
        assert score.log_likelihood == pytest.approx(expected, 1e-5)
        assert score.perplexity == pytest.approx(math.exp(-expected / size), 1e-4)
        assert score.bits_per_byte == pytest.approx(-expected / size / math.log(2), 1e-5)
    with pytest.raises(TypeError, match="list of strings"):
        model.score("one document")


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}])
def test_greedy_generation_takes_the_likeliest_tokens(model, greedy):
    ids = model.encode("And")
    for _ in range(12):
        ids.append(int(model.forward(ids, output="last_logits").argmax()))
    assert model.generate("And", max_tokens=12, **greedy) == model.decode(ids[4:]).rstrip("\ufffd")


def test_a_seed_and_a_state_fix_the_text(model):
    text, state = model.generate("And he said", seed=1, max_tokens=20), model.read("And he")
    assert text != model.generate("And he said", seed=2, max_tokens=20)
    assert "".join(model.stream(" said", state=state, seed=1, max_tokens=20)) == text
    assert model.generate(state=model.read(" said", state), seed=1, max_tokens=20) == text
    assert state.tokens == 7


@pytest.mark.parametrize("bad", [{"temperature": -1}, {"top_k": -1}, {"top_p": 2}, {"seed": -1}, {"max_tokens": -1}])
def test_bad_sampling(model, bad):
    with pytest.raises(ValueError, match="(?i)" + next(iter(bad)).replace("_", ".")):
        model.stream("And", **bad)


def test_only_text_needs_a_tokenizer(language_folder, tmp_path):
    model = linattn.load(shutil.copytree(language_folder, tmp_path / "model", ignore=shutil.ignore_patterns("token*")))
    assert model.forward([1]).shape == (1, 258)
    with pytest.raises(FileNotFoundError, match="tokenizer.json"):
        model.encode("text")


def test_a_hub_name_is_found_in_the_cache_and_pickled_as_a_name(model, language_folder, tmp_path):
    repository = tmp_path / "cache/models--owner--name"
    shutil.copytree(language_folder, repository / "snapshots" / ("1" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("1" * 40)
    code = "import linattn, pickle; print(pickle.dumps(linattn.load('owner/name')).hex())"
    pickled = run_python(code, cwd=tmp_path, HF_HUB_CACHE="cache")

    (tmp_path / "cache").rename(tmp_path / "elsewhere")
    code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])).score(['text']))"
    assert run_python(code, pickled, cwd=tmp_path, HF_HUB_CACHE="elsewhere") == str(model.score(["text"]))
    with pytest.raises(FileNotFoundError, match="owner/absent.*HF_HUB_OFFLINE"):
        linattn.load("owner/absent")


def test_a_forked_child_scores_but_cannot_go_on_generating(model):
    expected, pieces = model.score(DOCUMENTS * 20), model.stream("And")

    def child():
        assert model.score(DOCUMENTS * 20) == expected
        with pytest.raises(ValueError, match="forked"):
            next(pieces)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0

import copy
import json
import pickle
import runpy
import shutil

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from support import ROOT, normal, run_python, write_layer

import linattn

X = normal(8, 30, 32)


def test_another_process_resumes_a_stream(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = linattn.load(write_layer(tmp_path / "relative").name)
    _, state = model.advance(X[0], model.new_state())
    (tmp_path / "pickle").write_bytes(pickle.dumps((model, state, X[1])))
    code = """
import pickle, sys
model, state, x = pickle.load(open(sys.argv[1], "rb"))
print(model.advance(x, state)[0].tobytes().hex())
"""
    assert run_python(code, tmp_path / "pickle", cwd=ROOT) == model.advance(X[1], state)[0].tobytes().hex()


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_clones_in_one_process_need_no_files(clone, tmp_path):
    model = linattn.load(write_layer(tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    _, state = model.advance(X[0], model.new_state())
    y, _ = clone(model).advance(X[1], clone(state), inplace=True)
    assert np.array_equal(y, model.advance(X[1], state)[0])


def test_files_that_have_changed_are_refused_on_first_use(tmp_path):
    pickled = pickle.dumps(linattn.load(write_layer(tmp_path)))
    write_layer(tmp_path, seed=1)
    model = pickle.loads(pickled)
    with pytest.raises(ValueError, match="not the model that was pickled"):
        model.forward(X)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("tokenizer.json", lambda old: json.dumps(json.loads(old) | {"normalizer": {"type": "Lowercase"}})),
        ("chat_template.jinja", lambda _: "{{ messages }}"),
        ("generation_config.json", lambda _: '{"eos_token_id": 10}'),
        ("generation_config.json", lambda _: '{"temperature": 0.5}'),
    ],
)
def test_a_tokenizer_that_has_changed_is_refused(language_folder, tmp_path, name, contents):
    folder = shutil.copytree(language_folder, tmp_path / "model")
    pickled = pickle.dumps(linattn.load(folder))
    (folder / name).write_text(contents((folder / "tokenizer.json").read_text()))
    with pytest.raises(ValueError, match="its tokenizer"):
        pickle.loads(pickled).encode("Text")
    assert pickle.loads(pickle.dumps(linattn.load(folder))).encode("Text")


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_pickle_of_each_version_opens(version, monkeypatch):
    monkeypatch.chdir(ROOT)
    model, state, linear = pickle.loads((ROOT / f"tests/fixtures/pickle-v{version}.pickle").read_bytes())
    greedy = {"temperature": 0, "max_tokens": 12}
    assert model.generate(state=state, **greedy) == linattn.load("models/kjv-bytes").generate("And God", **greedy)
    assert [each.ravel().tolist() for each in linear.sums()] == [[2.0], [3.0]]


def test_a_later_format_is_refused(layer_folder):
    model = linattn.load(layer_folder)
    for thing in (model, model.new_state(), linattn.LinearState(normal(1, 1, 1, 1), normal(1, 1, 1))):
        with pytest.raises(ValueError, match="format version 3"):
            thing.__setstate__((3, *thing.__getstate__()[1:]))


def test_a_pickle_keeps_the_tokenizer_that_was_named(language_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(language_folder)
    folder = shutil.copytree(language_folder, tmp_path / "model", ignore=shutil.ignore_patterns("token*"))
    pickled = pickle.dumps(linattn.load(folder, tokenizer="tokenizer.json"))
    code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])).encode('text'))"
    assert run_python(code, pickled.hex(), cwd=ROOT) == str(linattn.load(language_folder).encode("text"))


def test_a_source_of_three_fields_still_opens(language_folder):
    model = linattn.load(language_folder)
    _, source, fingerprint, _ = model.__getstate__()
    earlier = object.__new__(type(model))
    earlier.__setstate__((1, source[:3], fingerprint))
    assert earlier.score(["text"]) == model.score(["text"])


def test_dask_workers_agree_with_one_process_and_load_once(tmp_path):
    forward = runpy.run_path(str(ROOT / "examples/dask_forward.py"))["forward"]
    model = linattn.load(write_layer(tmp_path / "model"))
    options = {"host": "127.0.0.1", "dashboard_address": None, "processes": True}
    with LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster, Client(cluster) as client:
        # Sequences that are cut into pieces must be put together first.
        assert np.array_equal(forward(model, da.from_array(X, chunks=(1, 7, 16))).compute(), model.forward(X))

        def on_each_worker(x):
            workers = client.scheduler_info()["workers"]
            return client.gather([client.submit(model.forward, x, workers=name, pure=False) for name in workers])

        on_each_worker(X)
        shutil.rmtree(tmp_path / "model")
        assert [np.array_equal(y, model.forward(-X)) for y in on_each_worker(-X)] == [True, True]


def test_the_dask_example_as_a_program(layer_folder, tmp_path):
    np.save(tmp_path / "x.npy", X)
    code = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    run_python(code, ROOT / "examples/dask_forward.py", layer_folder, "x.npy", "y.npy", cwd=tmp_path)
    assert np.array_equal(np.load(tmp_path / "y.npy"), linattn.load(layer_folder).forward(X))

"""Follows the manual as a reader would. `cargo test` runs its Rust snippets."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache
from serving import PROGRAM, needs_program
from snippets import FENCE, PAGES, matches, read
from support import ROOT

RUNNABLE = ("sh", "console", "python")
RUST = ("rust", "rust,no_run")
DATA = ("json", "toml", "text")

# The one model on the hub that a snippet may use. The tests are offline, so it must be in the cache.
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHOWN_ADDRESS = "127.0.0.1:8000"
BASH = ["bash", "-e", "-o", "pipefail", "-c"]
STREAMS = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


class Reader(contextlib.ExitStack):
    """Runs one page's snippets, which share their files, their Python variables and their server."""

    def __init__(self):
        super().__init__()
        self.scope, self.address = {"__name__": "__main__"}, None

    def run(self, snippet):
        if snippet.mark == "server":
            return self.start_server(snippet)
        if SHOWN_ADDRESS in snippet.code:
            assert self.address, f"{snippet.place} calls a server that its page has not started"
            snippet.code = snippet.code.replace(SHOWN_ADDRESS, self.address)
        if snippet.label == "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(snippet.code, snippet.place, "exec"), self.scope)
            return printed.getvalue()
        done = subprocess.run([*BASH, snippet.code], timeout=600, **STREAMS)
        assert done.returncode == 0, f"{snippet.place} failed:\n{done.stdout}"
        return done.stdout

    def start_server(self, snippet):
        """On a free port, since the one shown may belong to another program."""
        server = self.enter_context(subprocess.Popen([*BASH, f"exec {snippet.code.strip()} --port 0"], **STREAMS))
        self.callback(server.kill)
        for line in server.stdout:
            if found := re.search(r"127\.0\.0\.1:\d+", line):
                self.address = found[0]
                return line
        pytest.fail(f"{snippet.place} started no server")


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """In a folder like the repository's root, with the program and this Python on the path."""
    for name in ("models", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{PROGRAM.parent}{os.pathsep}{Path(sys.executable).parent}", prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Reader() as reader:
        yield reader


def to_run(page):
    own = [snippet for snippet in read(page) if snippet.label in RUNNABLE and not snippet.skip_reason]
    if own and own[0].mark.startswith("after: "):
        return to_run(Path(page).with_name(own[0].mark.removeprefix("after: ")).as_posix()) + own
    return own


@needs_program
@pytest.mark.parametrize("page", list(filter(to_run, PAGES)))
def test_the_snippets_run_and_print_what_is_shown(page, reader):
    for snippet in to_run(page):
        if HUB_MODEL in snippet.code and not try_to_load_from_cache(HUB_MODEL, "model.safetensors"):
            pytest.skip(f"from {snippet.place} on: fetch its model first, with `linattn info --download {HUB_MODEL}`")
        printed = reader.run(snippet)
        if snippet.output is not None and snippet.mark != "output varies":
            assert matches(snippet.output, printed), f"{snippet.place} printed:\n{printed}"


@pytest.mark.parametrize("snippet", [snippet for page in PAGES for snippet in read(page)], ids=lambda each: each.place)
def test_a_snippet_is_labelled_and_well_formed(snippet):
    """A snippet that is not run is reported here, once its syntax has been checked."""
    assert snippet.label in (*RUNNABLE, *RUST, *DATA)
    assert re.fullmatch(r"|server|output varies|(skip|after): .+", snippet.mark)
    assert snippet.code.strip()
    if snippet.label == "json":
        json.loads(snippet.code)
    elif snippet.label in RUST:
        page = snippet.place.split(":")[0]
        assert f'include_str!("../{page}")' in (ROOT / "src/lib.rs").read_text("utf-8"), "it is not among the doctests"
        assert bool(snippet.skip_reason) == (snippet.label == "rust,no_run")
    elif snippet.label == "python":
        compile(snippet.code, snippet.place, "exec")
    elif snippet.label in RUNNABLE:
        subprocess.run(["bash", "-n", "-c", snippet.code], check=True)
    if snippet.skip_reason:
        pytest.skip(f"{snippet.place}: {snippet.skip_reason}")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    def prose(path):
        return FENCE.sub("", path.read_text("utf-8"))

    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(ROOT / page)):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], name


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in readme] == []


def test_outputs_may_differ_only_in_what_varies():
    shown = "back end   avx2\n...\nspeed 1.5e3 tokens/s\n"
    assert matches(shown, "back end neon\nthreads 2\nspeed    27 tokens/s\n")
    assert not matches(shown, "back end neon\nrate 27 tokens/s\n")
    assert not matches(shown, "back end neon\nspeed NaN tokens/s\n")
    assert not matches(shown, "back end neon\nspeed 27 tokens/s\nerror\n")

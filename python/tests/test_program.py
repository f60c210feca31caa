"""The program that the package holds acts as the stand-alone one does."""

import os
import signal
import subprocess
import sys
import time

import pytest

PROGRAM = [sys.executable, "-c", "import sys, linattn_program; sys.exit(linattn_program.main())"]


def run(*arguments, **options):
    return subprocess.run([*PROGRAM, *arguments], input="", capture_output=True, text=True, timeout=60, **options)


def test_it_prints_its_results_and_has_the_usual_statuses():
    done = run("generate", "--prompt", "And God", "--greedy", "--max-tokens", "10")
    assert (done.returncode, done.stdout) == (0, " said unto\n")
    assert done.stderr.startswith("read 8 tokens, ") and "; generated 10, " in done.stderr
    assert run("info", b"no such \xff folder").returncode == 1
    done = run("--no-such-option")
    assert done.returncode == 2 and "Usage: linattn " in done.stderr


def test_it_does_not_import_numpy():
    assert "numpy" not in run("info", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_it_and_leaves_no_file(number, tmp_path):
    command = [*PROGRAM, "generate", "--prompt-file", "prompt", "--state-out", "state"]
    (tmp_path / "prompt").write_text("And God " * 100_000)

    def as_in_a_terminal():
        for each in (signal.SIGINT, signal.SIGHUP):
            signal.signal(each, signal.SIG_DFL)

    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.DEVNULL, preexec_fn=as_in_a_terminal) as process:
        while process.poll() is None and len(os.listdir(tmp_path)) < 2:
            time.sleep(0.01)
        process.send_signal(number)
        assert (process.wait(10), os.listdir(tmp_path)) == (130, ["prompt"])


def test_an_output_does_not_take_the_place_of_a_closed_stream(tmp_path):
    arguments = ["generate", "--prompt", "And", "--max-tokens", "3", "--state-out"]
    assert run(*arguments, tmp_path / "usual").returncode == 0
    subprocess.run(["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *PROGRAM, *arguments, tmp_path / "closed"], check=True)
    assert (tmp_path / "closed").stat().st_size == (tmp_path / "usual").stat().st_size

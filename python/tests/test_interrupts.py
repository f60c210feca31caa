"""Ctrl-C ends calls that would take from ten seconds to hours."""

import os
import signal
import socket
import threading

import numpy as np
import pytest
from serving import talker
from support import run_python

import linattn
from linattn import jobs

LINE = "And the rain fell upon the earth. "
LONG, MANY = LINE * 400_000, [LINE * 30] * 30_000
ONES = np.broadcast_to(np.ones((1, 1, 1, 2048), np.float32), (1, 20_000, 1, 2048))

CALLS = {
    "one forward pass": lambda lm, _: lm.log_likelihoods(np.zeros(10**7, np.int64)),
    "one pass in place": lambda lm, state: lm.advance(np.zeros(10**7, int), state, output="last_logits", inplace=True),
    "an operator": lambda lm, _: linattn.gated_attention(ONES, ONES, ONES),
    "encode": lambda lm, _: lm.encode(LONG),
    "read": lambda lm, state: lm.read(LONG, state),
    "score many": lambda lm, _: lm.score(MANY),
    "score one": lambda lm, _: lm.score([LONG], per_token=True),
    "embed many": lambda lm, _: lm.embed(MANY),
    "embed one": lambda lm, _: lm.embed([LINE * 1500] * 200),
    "a long prompt": lambda lm, _: lm.generate([[{"role": "user", "content": LONG}]]),
    "many prompts": lambda lm, _: lm.generate(MANY),
    "classify": lambda lm, _: lm.classify(MANY, ["yes", "no"]),
    "a job": lambda lm, _: jobs.generate(lm, [LINE] * 30_000),
}


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return linattn.load(talker(tmp_path_factory.mktemp("interrupts") / "model"))


@pytest.mark.parametrize("name", CALLS)
def test_a_call_ends_at_the_signal_and_not_at_its_own_end(lm, name):
    """A call that ran to its end would be followed by the exception too, but that takes far longer."""
    state, is_late = lm.read("And"), threading.Event()
    timers = [threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)), threading.Timer(5, is_late.set)]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            [timer.start() for timer in timers]
            CALLS[name](lm, state)
    finally:
        [timer.cancel() for timer in timers]
        signal.signal(signal.SIGINT, before)
    assert not is_late.is_set()
    assert lm.generate(state=state, temperature=0, max_tokens=5) == lm.generate("And", temperature=0, max_tokens=5)


def test_the_wait_for_a_silent_hub_ends(tmp_path):
    code = """
import linattn, signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    linattn.load("owner/name")
except KeyboardInterrupt:
    print("stopped")
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_ETAG_TIMEOUT": "1000"}
        assert run_python(code, cwd=tmp_path, HF_HOME="home", HF_HUB_OFFLINE="0", NO_PROXY="*", **hub) == "stopped"

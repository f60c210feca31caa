import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import normal, qkv, run_python

import linattn

# Enough work for the engine's pool.
INPUTS = qkv(2, 1024, 4, 64, 64)


def attend(_=None):
    return linattn.linear_attention(*INPUTS)[0]


def test_many_threads_call_while_the_engine_changes(layer_folder):
    model, x = linattn.load(layer_folder), normal(4, 500, 32)
    expected = attend(), model.forward(x)

    def call(index):
        linattn.set_num_threads(index % 3 + 1)
        return np.array_equal(attend(), expected[0]) and np.array_equal(model.forward(x), expected[1])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(12)))


def test_the_gil_is_released_and_a_changing_state_is_guarded():
    """With switching turned off, this thread can run during the other's calls only if they let go of the GIL."""
    _, state = linattn.linear_attention(*INPUTS)
    seen = threading.Event()

    def work():
        for _ in range(200):
            if not seen.is_set():
                linattn.linear_attention(*INPUTS, state=state, inplace=True)

    interval, worker = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(1000)
    try:
        worker.start()
        with pytest.raises(ValueError, match="in use"):
            state.sums()
    finally:
        seen.set()
        sys.setswitchinterval(interval)
        worker.join()


def test_forked_children_compute_while_the_parent_does():
    expected, stop = attend(), threading.Event()

    def keep_busy():
        while not stop.is_set():
            attend()

    with ThreadPoolExecutor(1) as threads:
        threads.submit(keep_busy)
        try:
            with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
                results = pool.map_async(attend, range(6), chunksize=1).get(timeout=120)
                assert pool.apply_async(linattn.get_num_threads).get(timeout=120) == 2
        finally:
            stop.set()
    assert all(np.array_equal(result, expected) for result in results)


def test_data_loader_workers():
    expected = torch.from_numpy(attend())
    options = {"batch_size": None, "num_workers": 2, "timeout": 120, "multiprocessing_context": "fork"}
    results = list(torch.utils.data.DataLoader([0, 1], collate_fn=lambda _: torch.from_numpy(attend()), **options))
    assert [torch.equal(result, expected) for result in results] == [True, True]


def test_defaults_come_from_the_environment():
    code = "import linattn; print(linattn.get_num_threads(), linattn.backend())"
    assert run_python(code, RAYON_NUM_THREADS="3", LINATTN_BACKEND="scalar") == "3 scalar"

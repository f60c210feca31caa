"""Spreads a model's batch over Dask workers.

    pip install "dask[array,distributed]"
    python examples/dask_forward.py my-model x.npy y.npy [--scheduler tcp://HOST:8786]

x.npy holds vectors, [batch, tokens, width], or token ids, [batch, tokens].
Each worker must find the model under the same path or hub name.
"""

import argparse
from contextlib import ExitStack
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import linattn

SEQUENCES_PER_TASK = 4


def forward(model: linattn.Model | linattn.LanguageModel, x: Any) -> Any:
    """`model.forward` over a Dask array of vectors, [batch, tokens, width], or of token ids, [batch, tokens]."""
    x = x.rechunk(dict.fromkeys(range(1, x.ndim), -1))
    # A batch without sequences tells the output's type, and its other axes.
    empty = model.forward(np.zeros((0, *x.shape[1:]), x.dtype))
    return x.map_blocks(
        model.forward,
        chunks=(x.chunks[0], *empty.shape[1:]),
        drop_axis=list(range(empty.ndim, x.ndim)),
        new_axis=list(range(x.ndim, empty.ndim)),
        meta=empty,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("--scheduler", help="by default, two worker processes on this machine")
    args = parser.parse_args()

    x = da.from_array(np.load(args.input), chunks={0: SEQUENCES_PER_TASK})
    y = forward(linattn.load(args.model), x)
    with ExitStack() as stack:
        cluster = args.scheduler or stack.enter_context(
            LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None)
        )
        client = stack.enter_context(Client(cluster))
        # Dask already runs a task on each core.
        client.run(linattn.set_num_threads, 1)
        np.save(args.output, y.compute())


if __name__ == "__main__":
    main()

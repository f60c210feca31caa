"""Times PyTorch models with and without `linattn.torch.accelerate`, taking turns, and checks that they agree.

pip install . torch transformers kornia
python3 benches/torch_models.py [--threads N]
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import transformers
from kornia.feature.loftr.loftr_module.transformer import LoFTREncoderLayer

import linattn
from linattn.torch import accelerate

ROUNDS = 9
Workload = tuple[torch.nn.Module, Callable[[], torch.Tensor]]


def qwen(width: int, heads: int) -> Any:
    """Four layers, of which three are Gated DeltaNet with heads of width 128."""
    sizes: dict[str, Any] = {"hidden_size": width, "intermediate_size": width * 7 // 2, "vocab_size": 4096}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": heads // 2, "num_key_value_heads": 2}
    config = transformers.Qwen3_5TextConfig(linear_num_key_heads=heads, linear_num_value_heads=heads, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def kimi(width: int, heads: int) -> Any:
    """Four dense layers, of which three are KDA with heads of width 128."""
    sizes: dict[str, Any] = {"hidden_size": width, "intermediate_size": width * 7 // 2, "vocab_size": 4096}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": heads, "num_key_value_heads": heads}
    sizes |= {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "mlp_layer_types": ["dense"] * 4}
    sizes |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    config = transformers.KimiLinearConfig(linear_num_heads=heads, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def mamba2(width: int) -> Any:
    """Four layers whose heads, of width 64, share keys of width 128."""
    sizes: dict[str, Any] = {"hidden_size": width, "num_heads": width // 32, "vocab_size": 4096}
    config = transformers.Mamba2Config(num_hidden_layers=4, n_groups=1, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prefill(model: Any, tokens: int) -> Workload:
    ids = torch.randint(4096, (1, tokens))
    return model, lambda: model(ids, logits_to_keep=1).logits


def decoding(model: Any, steps: int) -> Workload:
    ids = torch.randint(4096, (steps, 1, 1))

    def run() -> Any:
        result = model(ids[0])
        for token in ids[1:]:
            result = model(token, cache=result.cache)
        return result.logits

    return model, run


def loftr(tokens: int) -> Workload:
    layer, x, source = LoFTREncoderLayer(256, 8).eval(), torch.randn(1, tokens, 256), torch.randn(1, tokens, 256)
    return layer, lambda: layer(x, source)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "Qwen3.5 of width 512, prefill of 1024": lambda: prefill(qwen(512, 8), 1024),
    "Qwen3.5 of width 1024, prefill of 1024": lambda: prefill(qwen(1024, 16), 1024),
    "Qwen3.5 of width 512, 32 decoding steps": lambda: decoding(qwen(512, 8), 32),
    "Kimi Linear of width 512, prefill of 512": lambda: prefill(kimi(512, 4), 512),
    "Mamba-2 of width 512, prefill of 1024": lambda: prefill(mamba2(512), 1024),
    "Mamba-2 of width 512, 32 decoding steps": lambda: decoding(mamba2(512), 32),
    "LoFTR encoder layer, 4800 tokens": lambda: loftr(4800),
}


@contextmanager
def left_spinning(model: torch.nn.Module) -> Iterator[None]:
    """Accelerated, but with PyTorch's threads competing."""
    with accelerate(model), mock.patch("linattn.torch._openmp.MIN_VALUES", sys.maxsize):
        yield


CONTENDERS: list[Callable[[torch.nn.Module], AbstractContextManager[Any]]] = [nullcontext, accelerate, left_spinning]


def measure(name: str, model: torch.nn.Module, run: Callable[[], torch.Tensor]) -> list[float]:
    """Each contender's median, in milliseconds."""
    expected = run()
    with accelerate(model):
        if not (run() - expected).abs().max() <= 1e-4 * expected.abs().max():
            sys.exit(f"{name}: the accelerated model differs")
    times: list[list[float]] = [[] for _ in CONTENDERS]
    for _ in range(ROUNDS):
        for contender, milliseconds in zip(CONTENDERS, times, strict=True):
            with contender(model):
                run()  # Brings threads and memory to their steady state.
                started = time.perf_counter()
                run()
                milliseconds.append((time.perf_counter() - started) * 1e3)
    return [statistics.median(milliseconds) for milliseconds in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=linattn.get_num_threads())
    threads = parser.parse_args().threads
    linattn.set_num_threads(threads)
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)

    print("| model | PyTorch ms | accelerated ms | gain | gain with PyTorch's threads left spinning |")
    print("|---|--:|--:|--:|--:|")
    for name, make in WORKLOADS.items():
        plain, ours, spinning = measure(name, *make())
        print(f"| {name} | {plain:.1f} | {ours:.1f} | {plain / ours:.2f}× | {plain / spinning:.2f}× |", flush=True)


if __name__ == "__main__":
    main()

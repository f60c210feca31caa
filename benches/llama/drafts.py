"""Times one stream with drafts and without, by running benches/drafts.rs.

pip install gguf llama-cpp-python
python3 benches/llama/drafts.py [qwen-0.8b-draft] [qwen-4b-draft] [copy] [--rounds N]

A shape has random weights in Q4_K_M, with a draft block of the real size, and the benchmark sets how often a draft is
right. In `copy`, SmolLM2 really repeats a passage from its prompt, and its drafts are looked up.
"""

import argparse
import subprocess
from pathlib import Path

from random_gguf import random_gguf

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["qwen-0.8b-draft", "qwen-4b-draft", "copy"])
    parser.add_argument("--rounds", default="5")
    args = parser.parse_args()
    for case in args.cases:
        words = ["copy", TRAINED] if case == "copy" else ["block", str(random_gguf(case, "q4_k_m", chat=True))]
        print(f"\n{case}\n", flush=True)
        command = ["cargo", "bench", "--quiet", "--bench", "drafts", "--", *words, args.rounds]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


if __name__ == "__main__":
    main()

"""Pads a Llama model with zeros until every matrix is wide enough for K-quants. It still computes the same function.

python3 benches/llama/widen.py MODEL FOLDER

Of SmolLM2's own matrices, only the down projections fill blocks of 256. With the copy, divergence.py tries the
K-quants' products on the inputs of every layer, whose outliers differ.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BLOCK = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder")
    args = parser.parse_args()

    narrow = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    config = narrow.config
    width = -(-config.hidden_size // BLOCK) * BLOCK
    share = config.hidden_size / width
    group, heads = config.num_attention_heads // config.num_key_value_heads, width // config.head_dim
    config.update({"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": heads // group})
    # The zeros lower each norm's mean square, which its epsilon and its gain make up for.
    config.rms_norm_eps *= share
    wide = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, weight in narrow.state_dict().items():
        padded = wide.state_dict()[name].zero_()
        padded[tuple(slice(size) for size in weight.shape)] = weight * share**0.5 if "norm" in name else weight
    wide.save_pretrained(args.folder)
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.folder)


if __name__ == "__main__":
    main()

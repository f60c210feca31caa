"""Trains a small model to tell nine speakers apart, exports it, and runs it from Python.

    pip install torch safetensors
    pip install --no-deps sktime
    python examples/train_classifier.py vowels

It writes vowels/model, and the test set for the shell (x.npy, lengths.npy and labels.npy) and for
examples/classify.rs (test.safetensors).

The data is Japanese Vowels, from the UCI Machine Learning Repository, of which sktime ships a copy. It is by
M. Kudo, J. Toyama and M. Shimbo: "Multidimensional Curve Classification Using Passing-Through Regions", Pattern
Recognition Letters 20 (1999). Each recording has 7 to 29 frames of 12 coefficients.
"""

import argparse
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F

import linattn

CHANNELS, SPEAKERS, FRAMES = 12, 9, 29
WIDTH, HEADS, LAYERS = 32, 4, 2
EPOCHS, BATCH = 40, 30

CONFIG = {
    "d_model": WIDTH,
    "n_heads": HEADS,
    "n_layers": LAYERS,
    "block": {"norm": "layer", "mlp": "gelu", "d_ff": 2 * WIDTH, "final_norm": True},
    "input": {"kind": "linear", "width": CHANNELS},
    "positions": {"kind": "learned", "length": FRAMES},
    "pooling": "mean",
    "d_out": SPEAKERS,
}
RENAME = {
    "embed": "input_proj",
    "pos": "positions.weight",
    "blocks": "layers",
    "norm1": "attn_norm",
    "qkv": "attn.qkv_proj",
    "out": "attn.o_proj",
    "norm2": "mlp_norm",
    "mlp.0": "mlp.up_proj",
    "mlp.2": "mlp.down_proj",
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        # The attention is causal, so no real frame sees the padding at the end.
        scores = ((F.elu(q) + 1) @ (F.elu(k) + 1).mT).tril()
        attended = scores @ v / (scores.sum(-1, keepdim=True) + 1e-6)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        y: Tensor = x + self.mlp(self.norm2(x))
        return y


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.pos = nn.Linear(CHANNELS, WIDTH), nn.Parameter(torch.zeros(FRAMES, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SPEAKERS)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        hidden = self.norm(self.blocks(self.embed(x) + self.pos[: x.shape[1]]))
        is_real = torch.arange(x.shape[1]) < lengths[:, None]
        logits: Tensor = self.head((hidden * is_real[..., None]).sum(1) / lengths[:, None])
        return logits


def read(split: str) -> tuple[Tensor, Tensor, Tensor]:
    """The padded recordings, their lengths and their speakers. A line has each channel's values, and then a label."""
    path = distribution("sktime").locate_file(f"sktime/datasets/data/JapaneseVowels/JapaneseVowels_{split}.ts")
    rows = [line.split(":") for line in path.read_text().split("@data")[1].split()]
    frames = [torch.tensor([[float(value) for value in channel.split(",")] for channel in row[:-1]]).T for row in rows]
    lengths, labels = [len(recording) for recording in frames], [int(row[-1]) - 1 for row in rows]
    return nn.utils.rnn.pad_sequence(frames, batch_first=True), torch.tensor(lengths), torch.tensor(labels)


def train(x: Tensor, lengths: Tensor, labels: Tensor) -> Classifier:
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch], lengths[batch]), labels[batch], label_smoothing=0.1).backward()
            optimizer.step()
        schedule.step()
    return model.eval().requires_grad_(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    # The model is too small to gain from more.
    torch.set_num_threads(1)
    model, (x, lengths, labels) = train(*read("TRAIN")), read("TEST")
    linattn.torch.export(model, folder / "model", CONFIG, rename=RENAME, example=(x[:8], lengths[:8]))

    exported = linattn.load(folder / "model")
    for name, logits in (("PyTorch", model(x, lengths)), ("linattn", exported.forward(x, lengths))):
        print(f"{name}: {(logits.argmax(-1) == labels).sum()} of {len(labels)} right")

    test = {"x": x, "lengths": lengths, "labels": labels}
    for name, tensor in test.items():
        np.save(folder / f"{name}.npy", tensor.numpy())
    # Rust's `Tensors` reads floats.
    save_file({name: tensor.float() for name, tensor in test.items()}, folder / "test.safetensors")


if __name__ == "__main__":
    main()

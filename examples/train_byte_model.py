"""Trains a byte-level Gated DeltaNet on a CPU, and saves it as flash-linear-attention would.

The built-in model comes from the King James Bible (public domain), as Debian's bible-kjv prints it:

    bible -f Gen1:1-Rev22:21 | cut -d ' ' -f 2- > verses.txt
    python examples/train_byte_model.py verses.txt model --held-out held-out.txt
    linattn score model held-out.txt

It needs torch, safetensors and tokenizers. The modules' attribute names are fla's tensor names.
"""

import argparse
import json
import math
import random
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH, LAYERS, HEADS, HEAD_DIM, MLP_WIDTH, CONV_SIZE, EPS = 96, 3, 2, 32, 256, 4, 1e-6
START, END, VOCAB = 256, 257, 258  # The ids below these are bytes.
PADDING = -100  # The target that cross_entropy ignores.
CHUNK, BATCH_TOKENS, HELD_OUT_EVERY = 32, 1536, 50


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """All are [batch, heads, chunks, CHUNK, width]. `decay`, in log space, and `beta` have width 1."""
    total = decay.cumsum(-2)
    fade = (total - total.mT).tril().exp().tril()  # What is left at one token of an earlier one's write.
    # A write depends on the chunk's earlier writes, and on the state that the chunk starts from.
    overlap, eye = beta * k @ k.mT * fade, torch.eye(CHUNK)
    solve = torch.linalg.solve_triangular(overlap, eye, upper=False, unitriangular=True) * beta.mT
    parts = solve @ v, solve @ (k * total.exp()), q * total.exp(), q @ k.mT * fade, k * fade[..., -1:, :].mT
    state, outputs = q.new_zeros(*q.shape[:2], HEAD_DIM, HEAD_DIM), []
    for fresh, stale, query, scores, key, kept in zip(
        *(part.unbind(2) for part in (*parts, total[..., -1:, :].exp())), strict=True
    ):
        writes = fresh - stale @ state
        outputs.append(query @ state + scores @ writes)
        state = kept * state + key.mT @ writes
    return torch.stack(outputs, 2) / math.sqrt(HEAD_DIM)


class ShortConvolution(nn.Conv1d):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, CONV_SIZE, groups=width, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        # As an image with its channels last, [batch, tokens, width] needs no transposing.
        image = F.pad(input, (0, 0, CONV_SIZE - 1, 0)).unsqueeze(1).permute(0, 3, 1, 2)
        return F.silu(F.conv2d(image, self.weight.unsqueeze(2), groups=self.groups).permute(0, 2, 3, 1).squeeze(1))


class GatedDeltaNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        inner = HEADS * HEAD_DIM
        self.q_proj, self.k_proj, self.v_proj, self.g_proj = (linear(WIDTH, inner) for _ in range(4))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (ShortConvolution(inner) for _ in range(3))
        self.a_proj, self.b_proj = linear(WIDTH, HEADS), linear(WIDTH, HEADS)
        self.A_log = nn.Parameter(torch.zeros(HEADS))
        self.dt_bias = nn.Parameter(torch.linspace(-4, -1, HEADS))
        self.o_norm, self.o_proj = nn.RMSNorm(HEAD_DIM, EPS), linear(inner, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.q_conv1d(self.q_proj(x)), self.k_conv1d(self.k_proj(x)), self.v_conv1d(self.v_proj(x))
        decay, beta = -self.A_log.exp() * F.softplus(self.a_proj(x) + self.dt_bias), self.b_proj(x).sigmoid()
        q, k, v, decay, beta = (
            part.unflatten(2, (HEADS, -1)).transpose(1, 2).contiguous().unflatten(2, (-1, CHUNK))
            for part in (q, k, v, decay, beta)
        )
        q, k = (part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for part in (q, k))
        heads = self.o_norm(gated_delta_rule(q, k, v, decay, beta))
        y: Tensor = self.o_proj(heads.flatten(2, 3).transpose(1, 2).flatten(2) * F.silu(self.g_proj(x)))
        return y


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn_norm, self.attn, self.mlp_norm = nn.RMSNorm(WIDTH, EPS), GatedDeltaNet(), nn.RMSNorm(WIDTH, EPS)
        self.mlp = nn.ModuleDict({name: linear(WIDTH, MLP_WIDTH) for name in ("gate_proj", "up_proj")})
        self.mlp["down_proj"] = linear(MLP_WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x))
        normed = self.mlp_norm(x)
        y: Tensor = x + self.mlp["down_proj"](F.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed))
        return y


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        embeddings, layers = nn.Embedding(VOCAB, WIDTH), nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.model = nn.ModuleDict({"embeddings": embeddings, "layers": layers, "norm": nn.RMSNorm(WIDTH, EPS)})
        self.lm_head = linear(WIDTH, VOCAB)

    def forward(self, documents: list[list[int]]) -> Tensor:
        """The loss in nats of each id, given the start token and the ids before it; 0 for padding."""
        tokens = math.ceil(max(map(len, documents)) / CHUNK) * CHUNK
        targets = torch.tensor([ids + [PADDING] * (tokens - len(ids)) for ids in documents])
        x = F.pad(targets[:, :-1].clamp(min=0), (1, 0), value=START)
        for module in self.model.values():
            x = module(x)
        return F.cross_entropy(self.lm_head(x).flatten(0, 1), targets.flatten(), reduction="none")


def batches(documents: list[list[int]]) -> list[list[list[int]]]:
    """Batches of documents that have the same number of chunks, in random order."""
    by_chunks: dict[int, list[list[int]]] = {}
    for ids in random.sample(documents, len(documents)):
        by_chunks.setdefault(math.ceil(len(ids) / CHUNK), []).append(ids)
    result: list[list[list[int]]] = []
    for chunks, group in by_chunks.items():
        size = math.ceil(BATCH_TOKENS / CHUNK / chunks)
        result += (group[start : start + size] for start in range(0, len(group), size))
    return random.sample(result, len(result))


def train(model: LanguageModel, lines: list[bytes], epochs: int) -> None:
    documents = [[*line, END] for line in lines]
    steps = [batch for _ in range(epochs) for batch in batches(documents)]
    matrices = [p for p in model.model["layers"].parameters() if p.ndim == 2 and len(p) > HEADS]
    others = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    optimizers = [
        torch.optim.Muon(matrices, lr=6e-3, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=6e-3, weight_decay=0.01, betas=(0.9, 0.98), fused=True),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 50, 1 - step / len(steps)))
        for optimizer in optimizers
    ]
    for step, batch in enumerate(steps):
        model.zero_grad()
        loss = model(batch).sum() / sum(map(len, batch))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        if step % 100 == 0:
            print(f"step {step} of {len(steps)}: {loss.item() / math.log(2):.3f} bits per token", flush=True)


def byte_tokenizer() -> Tokenizer:
    """Maps each byte to its value. With no merges, no text gives the start or the end token."""
    # The byte-level alphabet spells a printable byte as itself, and the rest from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate([*letters, "<s>", "</s>"])}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def export(model: LanguageModel, folder: Path) -> None:
    """Rounds the model's weights to bf16, and saves them."""
    config = {
        "architectures": ["GatedDeltaNetForCausalLM"],
        "model_type": "gated_deltanet",
        "dtype": "bfloat16",
        "vocab_size": VOCAB,
        "bos_token_id": START,
        "eos_token_id": END,
        "hidden_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_heads": HEADS,
        "head_dim": HEAD_DIM,
        "expand_v": 1.0,
        "conv_size": CONV_SIZE,
        "intermediate_size": MLP_WIDTH,
        "norm_eps": EPS,
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.bfloat16().state_dict(), folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    byte_tokenizer().save(str(folder / "tokenizer.json"), pretty=False)


@torch.no_grad()
def bits_per_byte(model: LanguageModel, lines: list[bytes]) -> float:
    """As `linattn score` counts: in f32, each line after the start token, and without the end token."""
    model.float()
    nats: float = sum(model(batch).double().sum().item() for batch in batches([list(line) for line in lines]))
    return nats / math.log(2) / sum(map(len, lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="UTF-8 text, one document a line")
    parser.add_argument("folder", type=Path, help="where to save the model")
    parser.add_argument("--held-out", type=Path, help=f"where to save every {HELD_OUT_EVERY}th line, the test set")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # Long decays underflow, and subnormal numbers are slow.

    lines = [line.encode() for line in args.text.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    held_out = lines[::HELD_OUT_EVERY]
    if args.held_out:
        args.held_out.write_bytes(b"\n".join(held_out) + b"\n")
    unseen = set(held_out)  # Some lines occur more than once.
    model = LanguageModel()
    train(model, [line for line in lines if line not in unseen], args.epochs)
    export(model, args.folder)
    print(f"{bits_per_byte(model, held_out):.6f} bits per byte on {len(held_out)} held-out lines")


if __name__ == "__main__":
    main()

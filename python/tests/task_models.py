"""Every model that format 2 can describe, in plain PyTorch and under the format's names."""

import torch
from torch import nn
from torch.nn import functional as F


def rotate(x, theta):
    """`x` is [batch, tokens, heads, width]."""
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[1])[:, None, None] * theta ** (-torch.arange(half, dtype=x.dtype) / half)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def sinusoids(tokens, width):
    angles = torch.arange(tokens)[:, None] / 10000 ** (torch.arange(0, width, 2, dtype=torch.float64) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width]


class Mixer(nn.Module):
    def __init__(self, config, kind):
        super().__init__()
        self.config, self.kind = config, kind
        width, heads = config["d_model"], config["n_heads"]
        key_dim = config.get("head_dim", width // heads)
        value_dim = config.get("value_dim", key_dim)
        for letter, dim in zip("qkv", (key_dim, key_dim, value_dim), strict=True):
            self.add_module(f"{letter}_proj", nn.Linear(width, heads * dim))
        self.o_proj = nn.Linear(heads * value_dim, width)
        if kind in ("linear", "softmax"):
            return
        for letter, dim in zip("qkv", (key_dim, key_dim, value_dim), strict=True):
            if taps := config.get("conv_size"):
                self.add_module(f"{letter}_conv1d", nn.Conv1d(heads * dim, heads * dim, taps, groups=heads * dim))
        if config.get("output_gate"):
            self.g_proj = nn.Linear(width, heads * value_dim)
        self.add_module("g_norm" if kind == "gla" else "o_norm", nn.RMSNorm(value_dim, norm_eps(config)))
        if kind == "gla":
            self.gk_proj = nn.Sequential(nn.Linear(width, 16, bias=False), nn.Linear(16, heads * key_dim))
        else:
            self.b_proj = nn.Linear(width, heads)
        if kind == "gated_deltanet":
            self.a_proj = nn.Linear(width, heads, bias=False)
            self.A_log, self.dt_bias = nn.Parameter(torch.randn(heads) - 1), nn.Parameter(torch.randn(heads))

    def heads(self, x):
        return x.unflatten(-1, (self.config["n_heads"], -1))

    def project(self, letter, x):
        x = getattr(self, f"{letter}_proj")(x)
        if conv := getattr(self, f"{letter}_conv1d", None):
            x = conv(F.pad(x.mT, (self.config["conv_size"] - 1, 0))).mT
        return self.heads(F.silu(x) if conv or "delta" in self.kind else x)

    def forward(self, x):
        q, k, v = (self.project(letter, x) for letter in "qkv")
        out = self.attend(q, k, v) if self.kind in ("linear", "softmax") else self.recur(q, k, v, x)
        return self.o_proj(out.flatten(2))

    def attend(self, q, k, v):
        if rope := self.config.get("rope"):
            q, k = rotate(q, rope["theta"]), rotate(k, rope["theta"])
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if self.kind == "softmax":
            return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        scores = (F.elu(q) + 1) @ (F.elu(k) + 1).mT
        scores = scores if self.config.get("mode") == "bidirectional" else scores.tril()
        return (scores @ v / (scores.sum(-1, keepdim=True) + 1e-6)).transpose(1, 2)

    def recur(self, q, k, v, x):
        decay = torch.zeros_like(k)
        if self.kind == "gla":
            decay = self.heads(F.logsigmoid(self.gk_proj(x))) / 16
        else:
            q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
        if self.kind == "gated_deltanet":
            decay = decay - (self.A_log.exp() * F.softplus(self.a_proj(x) + self.dt_bias))[..., None]
        state, rows = x.new_zeros(*k[:, 0].shape, v.shape[-1]), []
        for t in range(x.shape[1]):
            state, update = state * decay[:, t, ..., None].exp(), v[:, t]
            if self.kind != "gla":
                update = self.b_proj(x[:, t]).sigmoid()[..., None] * (update - (k[:, t, ..., None] * state).sum(-2))
            state = state + k[:, t, ..., None] * update[:, :, None]
            rows.append((q[:, t, ..., None] * state).sum(-2) / k.shape[-1] ** 0.5)
        out = (self.g_norm if self.kind == "gla" else self.o_norm)(torch.stack(rows, 1))
        return out * F.silu(self.heads(self.g_proj(x))) if self.config.get("output_gate") else out


def norm_eps(config):
    return 1e-5 if config["block"].get("norm") == "layer" else 1e-6


def norm(config):
    return (nn.LayerNorm if config["block"].get("norm") == "layer" else nn.RMSNorm)(config["d_model"], norm_eps(config))


class Block(nn.Module):
    def __init__(self, config, kind):
        super().__init__()
        width, self.post = config["d_model"], config["block"].get("placement") == "post"
        self.attn_norm, self.attn, self.mlp_norm = norm(config), Mixer(config, kind), norm(config)
        self.mlp = nn.ModuleDict({"up_proj": nn.Linear(width, 4 * width), "down_proj": nn.Linear(4 * width, width)})
        self.activation = F.gelu

    def feed_forward(self, x):
        return self.mlp.down_proj(self.activation(self.mlp.up_proj(x)))

    def forward(self, x):
        for f, n in ((self.attn, self.attn_norm), (self.feed_forward, self.mlp_norm)):
            x = n(x + f(x)) if self.post else x + f(n(x))
        return x


class Task(nn.Module):
    def __init__(self, config):
        super().__init__()
        torch.manual_seed(0)
        self.config, width, mixers = dict(config), config["d_model"], config.get("mixer", "linear")
        given, positions = config.get("input", {}), config.get("positions", {})
        self.input_proj = nn.Linear(given["width"], width) if "width" in given else nn.Identity()
        self.embedding = nn.Embedding(given["vocab_size"], width) if "vocab_size" in given else nn.Identity()
        self.positions = nn.Embedding(positions["length"], width) if "length" in positions else None
        mixers = [mixers] * config["n_layers"] if isinstance(mixers, str) else mixers
        self.layers = nn.Sequential(*(Block(config, kind) for kind in mixers))
        self.norm = norm(config) if config["block"].get("final_norm") else nn.Identity()
        self.head = nn.Linear(width, config["d_out"]) if "d_out" in config else nn.Identity()
        for name, gain in self.named_parameters():
            if "norm" in name:
                gain.data += torch.randn_like(gain) / 4

    def forward(self, x):
        x = self.input_proj(self.embedding(x))
        if self.positions is not None:
            x = x + self.positions.weight[: x.shape[1]]
        elif "positions" in self.config:
            x = x + sinusoids(*x.shape[1:]).to(x.dtype)
        x = self.norm(self.layers(x))
        pooled = {None: x, "mean": x.mean(1), "first": x[:, 0], "last": x[:, -1], "max": x.amax(1)}
        return self.head(pooled[self.config.get("pooling")])


def configure(**fields):
    return {"d_model": 32, "n_heads": 2, "n_layers": 2, "block": {"mlp": "gelu", "final_norm": True}} | fields


def example(config, batch=3, tokens=40):
    given, generator = config.get("input", {}), torch.Generator().manual_seed(1)
    if "vocab_size" in given:
        return torch.randint(given["vocab_size"], (batch, tokens), generator=generator)
    return torch.randn(batch, tokens, given.get("width", config["d_model"]), generator=generator)

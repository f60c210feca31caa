"""`linattn.torch.export`."""

import re

import pytest
import torch
from support import ROOT, assert_close
from task_models import Mixer, Task, configure, example, sinusoids
from torch import nn

import linattn
from linattn.torch import export

ENDS = {"input": {"kind": "linear", "width": 5}, "positions": {"kind": "sinusoidal"}, "pooling": "mean", "d_out": 3}
CONFIG = configure(**ENDS)
X = example(CONFIG)


def doubled(module):
    module.register_forward_hook(lambda _, __, y: 2 * y)


FAULTS = {
    "input_proj": lambda model: doubled(model.input_proj),
    "positions": lambda model: model.config.pop("positions"),
    "layers.0.attn": lambda model: doubled(model.layers[0].attn),
    "layers.0.mlp": lambda model: setattr(model.layers[0], "activation", torch.relu),
    "layers.1.attn": lambda model: doubled(model.layers[1].attn),
    "layers.1.mlp": lambda model: setattr(model.layers[1], "activation", torch.relu),
    "norm": lambda model: setattr(model.norm, "eps", 0.5),
    "pooling": lambda model: model.config.update(pooling="max"),
    "head": lambda model: doubled(model.head),
    "what PyTorch's model does after": doubled,
}


@pytest.mark.parametrize("placement", ["pre", "post"])
@pytest.mark.parametrize("stage", FAULTS)
def test_the_first_layer_that_differs_is_named(stage, placement, tmp_path):
    block = CONFIG["block"] | {"placement": placement}
    config = CONFIG | {"block": block, "mixer": ["gated_deltanet", "linear"], "conv_size": 2, "rope": {"theta": 100}}
    model = Task(config)
    FAULTS[stage](model)
    with pytest.raises(ValueError, match=rf"first difference is in {stage} (\(by|its)"):
        export(model, tmp_path / "new" / "model", config, example=X)
    assert not list(tmp_path.iterdir())


def test_a_bare_layer_is_compared_too(tmp_path):
    config = {"d_model": 32, "n_heads": 2}
    export(Mixer(config, "linear"), tmp_path, config, example=example(config))
    with pytest.raises(ValueError, match="is in the attention layer"):
        export(Mixer(config, "linear"), tmp_path, config | {"n_heads": 4}, example=example(config))


def test_a_failure_leaves_an_earlier_export_and_a_success_replaces_only_that(tmp_path):
    model = Task(CONFIG).train()
    (tmp_path / "notes").write_text("mine")
    export(model, tmp_path, CONFIG, example=X)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert sorted(before) == ["config.json", "model.safetensors", "notes"]
    for change, words in [
        ({"pooling": "last"}, "is in pooling"),
        ({"pooling": None}, r"shape \[3, 40, 3\], and PyTorch's \[3, 3\]"),
        ({"d_out": 4}, r'^tensor "head.weight": expected shape \[4, 32\], found \[3, 32\]'),
        ({"pool": "mean"}, "unknown field `pool`"),
    ]:
        with pytest.raises(ValueError, match=words):
            export(model, tmp_path, CONFIG | change, example=X)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert model.training
    with pytest.raises(NotADirectoryError):
        export(model, tmp_path / "notes" / "model", CONFIG)


class Own(nn.Module):
    """Other names, one matrix for q, k and v, a table with a batch axis, a spare buffer, dropout, and lengths."""

    CONFIG = {"d_model": 8, "n_heads": 1, "block": {}, "positions": {"kind": "learned", "length": 50}}
    RENAME = {"pos": "positions.weight", "ln": "layers.0.attn_norm", "mix": "layers.0.attn", "out": "o_proj"}
    RENAME |= {"qkv": "qkv_proj", "auxiliary": None}

    def __init__(self):
        super().__init__()
        self.pos, self.ln, self.dropout = nn.Parameter(torch.randn(1, 50, 8)), nn.RMSNorm(8, 1e-6), nn.Dropout()
        self.mix, self.auxiliary = nn.ModuleDict({"qkv": nn.Linear(8, 24), "out": nn.Linear(8, 8)}), nn.Linear(8, 1)
        self.register_buffer("sines", sinusoids(4, 8))

    def forward(self, x, lengths):
        x = self.dropout(x + self.pos[:, : x.shape[1]])
        q, k, v = self.mix.qkv(self.ln(x)).chunk(3, -1)
        scores = ((nn.functional.elu(q) + 1) @ (nn.functional.elu(k) + 1).mT).tril()
        return x + self.mix.out(scores @ v / scores.sum(-1, keepdim=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_with_its_own_names_and_habits(dtype, tmp_path):
    model, x, lengths = Own().to(dtype), example(Own.CONFIG), torch.tensor([40, 3, 17])
    export(model, tmp_path, Own.CONFIG, rename=Own.RENAME, example=(x.to(dtype), lengths))
    assert model.pos.dtype == dtype
    assert_close(linattn.load(tmp_path).forward(x), model.float().eval()(x, lengths).detach())
    with pytest.raises(ValueError, match="no use for sines"):
        export(model, tmp_path, Own.CONFIG, rename=Own.RENAME)


def test_training_wrappers_need_no_renaming(tmp_path):
    model = Task(CONFIG)
    model.layers[1] = torch.compile(model.layers[1], backend="eager")
    export(nn.DataParallel(model), tmp_path, CONFIG)
    assert_close(linattn.load(tmp_path).forward(X), Task(CONFIG)(X).detach())


def test_unmatched_names_come_with_the_nearest(tmp_path):
    with pytest.raises(ValueError) as raised:
        export(Task(CONFIG), tmp_path, CONFIG, rename=lambda name: name.replace("up_proj", "up"))
    assert "the model has no layers.1.mlp.up_proj.weight; nearest: layers.1.mlp.up.weight," in str(raised.value)
    assert "(as layers.0.mlp.up.bias); nearest: layers.0.mlp.up_proj.bias," in str(raised.value)
    with pytest.raises(ValueError, match="would be called layers.0.attn.k_proj.weight"):
        export(Task(CONFIG), tmp_path, CONFIG, rename={"q_proj": "k_proj"})
    assert not list(tmp_path.iterdir())


def test_the_guides_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for page in ("own-model.md", "streams.md"):
        text, scope = (ROOT / "docs" / page).read_text("utf-8"), {}
        for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            exec(compile(block, page, "exec"), scope)
        assert f"```text\n{capsys.readouterr().out}```" in text

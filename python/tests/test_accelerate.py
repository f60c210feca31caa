import copy
import io
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers
from kornia.feature.loftr.loftr_module.transformer import LoFTREncoderLayer
from support import assert_close, run_python
from tiny_models import MODEL_TYPES, tiny_model

import linattn
from linattn.torch import accelerate

#: One model type for each recurrence.
KINDS = ["qwen3_5_text", "kimi_linear", "granitemoehybrid"]
IDS = torch.randint(1, 100, (2, 230), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Grows by one with each call of an operator of ours."""
    calls = []
    for name in ("gated_attention", "linear_attention"):
        operator = getattr(linattn._linattn, name)
        monkeypatch.setattr(linattn._linattn, name, lambda *args, run=operator: calls.append(1) or run(*args))
    return calls


def qwen():
    return tiny_model("qwen3_5_text")


def prefill(model):
    return model(IDS, use_cache=False)[0]


def cached_decoding(model):
    cache, outputs = {}, []
    for ids in IDS[:, :80].split([2, 1, 70, 1, 1, 5], 1):
        result = model(ids, use_cache=True, **cache)
        cache = {name: value for name, value in result.items() if isinstance(value, transformers.Cache)}
        assert cache
        outputs.append(result[0])
    return torch.cat(outputs, 1)


def padded_generation(model, **options):
    mask = torch.arange(20) >= torch.tensor([[0], [13]])
    options |= {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(IDS[:, :20] * mask, attention_mask=mask.long(), **options).logits)


def beam_search(model):
    return padded_generation(model, num_beams=2)


def right_padding(model):
    mask = torch.arange(40) < torch.tensor([[40], [9]])
    return model(IDS[:, :40], attention_mask=mask.long()).logits[mask]


def speculative_generation(model):
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(torch.arange(1, 100).repeat(1, 2), prompt_lookup_num_tokens=3, **options).logits)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_model_type_gives_the_same_outputs(model_type, calls):
    model = tiny_model(model_type, transformers.AutoModel)
    whole, stepped = prefill(model), cached_decoding(model)
    assert len(accelerate(model).switched) == 2
    assert_close(prefill(model), whole, 1e-4)
    assert len(calls) == 2
    assert_close(cached_decoding(model), stepped, 1e-4)
    assert len(calls) == 2 + 2 * 6


def test_no_model_type_is_left_out():
    kernels = re.compile(r'\("(chunk_gated_delta_rule|chunk_kda|mamba_chunk_scan_combined)"')
    files = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    theirs = {file.parent.name for file in files if kernels.search(file.read_text("utf-8"))}
    assert theirs == {model_type.removesuffix("_text") for model_type in MODEL_TYPES}


@pytest.mark.parametrize("model_type", KINDS)
@pytest.mark.parametrize("use", [padded_generation, beam_search, right_padding, speculative_generation])
def test_generation_gives_the_same_logits(model_type, use, calls):
    model = tiny_model(model_type)
    expected = use(model)
    accelerate(model)
    assert_close(use(model), expected, 1e-4)
    assert calls


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "kimi_linear", "mamba2"])
def test_bfloat16(model_type):
    model = tiny_model(model_type).bfloat16()
    expected = cached_decoding(model)
    accelerate(model)
    logits = cached_decoding(model)
    assert logits.dtype == expected.dtype
    assert_close(logits, expected, 0.1)


@pytest.mark.parametrize("model_type", KINDS)
def test_a_cache_outlives_the_acceleration(model_type):
    model = tiny_model(model_type)
    expected = model(IDS[:, :10]).logits[:, 9:]
    with accelerate(model):
        cache = model(IDS[:, :9], use_cache=True).past_key_values
    assert_close(model(IDS[:, 9:10], past_key_values=cache).logits, expected, 1e-4)


@pytest.mark.parametrize(
    ("model_type", "packing"),
    [
        ("qwen3_5_text", {"cu_seq_lens_q": torch.tensor([0, 4, 9])}),
        *[(model_type, {"seq_idx": torch.arange(9)[None] // 4}) for model_type in KINDS],
    ],
)
def test_packed_sequences_are_refused(model_type, packing):
    model = tiny_model(model_type)
    layer = model.get_submodule(accelerate(model).switched[0])
    with pytest.raises(ValueError, match="packed"):
        layer(torch.randn(1, 9, 48), **packing)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded])
def test_one_model_is_switched_copied_and_undone(clone, calls):
    model, other = qwen(), qwen()
    expected, names = prefill(model), list(model.state_dict())
    with accelerate(model):
        prefill(other)
        assert not calls and list(model.state_dict()) == names
        twin = clone(model)
    assert torch.equal(prefill(model), expected) and not calls

    model.model.layers[0].linear_attn.out_proj.weight.zero_()
    assert_close(prefill(twin), expected, 1e-4)
    assert len(calls) == 2
    accelerate(twin).undo()
    assert torch.equal(prefill(twin), expected) and len(calls) == 2


@pytest.mark.parametrize("masks", ["none", "bool", "float", "broadcast", "all padding", "weights"])
def test_loftr_gives_the_same_features(masks, calls):
    layer, x, source = LoFTREncoderLayer(64, 4).eval(), torch.randn(2, 90, 64), torch.randn(2, 600, 64)
    make = {
        "none": lambda w: None,
        "bool": lambda w: w > 0.3,
        "float": torch.round,
        "broadcast": lambda w: w[:1] > 0.3,
        "all padding": lambda w: w > torch.tensor([[0], [1]]),
        "weights": lambda w: w,
    }[masks]
    inputs = x, source, make(torch.rand(2, 90)), make(torch.rand(2, 600))
    expected = layer(*inputs)
    assert accelerate(layer).switched == ["attention"]
    assert_close(layer(*inputs), expected, 1e-4)
    assert len(calls) == (masks != "weights")


def test_gradients_are_refused():
    layer, x = LoFTREncoderLayer(32, 2), torch.randn(1, 9, 32)
    accelerate(layer)
    for run in (layer, torch.compile(layer, backend="eager")):
        with torch.enable_grad(), pytest.raises(ValueError, match="gradients"):
            run(x, x)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "mamba2"])
def test_a_model_compiles_whole(model_type, calls):
    model = tiny_model(model_type)
    expected, compiled = prefill(model), torch.compile(model, fullgraph=True, backend="eager")
    with accelerate(model):
        assert_close(prefill(compiled), expected, 1e-4)
    assert len(calls) == 2


@pytest.mark.parametrize("mask_type", [torch.bool, torch.float32])
@pytest.mark.parametrize(
    "record",
    [
        lambda layer, inputs: torch.compile(layer, fullgraph=True, backend="aot_eager"),
        lambda layer, inputs: torch.export.export(layer, inputs).module(),
    ],
    ids=["compile", "export"],
)
def test_loftr_in_a_graph(record, mask_type, calls):
    def inputs():
        return torch.randn(1, 9, 32), torch.randn(1, 20, 32), *((torch.rand(1, n) > 0.3).to(mask_type) for n in (9, 20))

    layer, later = LoFTREncoderLayer(32, 2), inputs()
    expected = layer(*later)
    accelerate(layer)
    graph = record(layer, inputs())
    calls.clear()
    assert_close(graph(*later), expected, 1e-4)
    assert len(calls) == (mask_type is torch.bool)


@pytest.mark.parametrize(
    ("heads", "dtype", "cuts"), [((4, 2, 2), torch.float32, None), ((1, 1, 3), torch.bfloat16, [0, 2, 9])]
)
def test_the_operators_declare_what_they_return(heads, dtype, cuts):
    qkv = [torch.rand(1, 9, count, width, dtype=dtype) for count, width in zip(heads, (8, 8, 5), strict=True)]
    cuts = cuts and torch.tensor(cuts)
    torch.library.opcheck(torch.ops.linattn.gated_attention, (*qkv, None, None, None, cuts, None, False))
    torch.library.opcheck(torch.ops.linattn.linear_attention, (*qkv, None, None, None, cuts, "causal", "elu", 1e-6))


def test_what_is_not_switched_is_reported():
    model = torch.nn.ModuleList(LoFTREncoderLayer(32, 2).attention for _ in range(3))
    model[0].feature_map = torch.relu
    model[1].forward = print
    with pytest.warns(UserWarning, match="switched 1 layers and skipped 2"):
        report = accelerate(model)
    assert (report.switched, list(report.skipped)) == (["2"], ["0", "1"])
    with pytest.warns(UserWarning, match="none that it knows"):
        assert accelerate(torch.nn.Linear(2, 2)).switched == []


def test_a_subclass_is_switched_unless_it_has_its_own_forward():
    layers = qwen().model.layers
    first, last = layers[0].linear_attn, layers[2].linear_attn
    first.__class__ = type("Renamed", (type(first),), {})
    last.__class__ = type("Rewritten", (type(last),), {"forward": lambda self, x: x})
    with pytest.warns(UserWarning, match="not the library's own"):
        report = accelerate(layers)
    assert (report.switched, list(report.skipped)) == (["0.linear_attn"], ["2.linear_attn"])


def test_a_function_that_has_changed_is_not_replaced(monkeypatch):
    def rule(query, key, value, g, beta, scale, **kwargs): ...

    model = qwen()
    library = sys.modules[type(model).__module__]
    rule.__module__ = library.__name__
    monkeypatch.setattr(library, "torch_chunk_gated_delta_rule", rule)
    with pytest.warns(UserWarning, match="takes `scale`"):
        assert not accelerate(model).switched


def test_users_of_fla_layers_are_sent_to_load():
    layer = type("GatedLinearAttention", (torch.nn.Module,), {"__module__": "fla.layers.gla"})()
    with pytest.warns(UserWarning, match="switched 0 layers and skipped 1.*linattn.load"):
        accelerate(torch.nn.Sequential(layer))


@pytest.mark.skipif(sys.platform != "linux", reason="threads are parked only on Linux")
def test_spinning_threads_sleep_while_ours_work():
    code = """
import os, pathlib, time, torch, linattn
from linattn.torch._openmp import MIN_VALUES, parked_threads

def others_run():
    others = (task for task in pathlib.Path("/proc/self/task").iterdir() if task.name != str(os.getpid()))
    return any((task / "stat").read_text().rpartition(")")[2].split()[0] == "R" for task in others)

linattn.set_num_threads(2)
torch.set_num_threads(2)
torch.ones(1 << 20).sum()
with parked_threads(MIN_VALUES):
    while others_run():
        time.sleep(0.01)
print(torch.ones(1 << 20).sum().item())
"""
    assert run_python(code, GOMP_SPINCOUNT="infinite") == "1048576.0"

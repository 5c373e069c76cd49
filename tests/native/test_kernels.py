"""The C kernels against float64, for each vector width that this CPU can run, and their use in a model."""

import gc
import itertools
import platform
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache, LayerShape
from infer_engines.backends.native.cpu import build, matmuls
from infer_engines.backends.native.cpu.fusions import CpuKernelSet
from infer_engines.backends.native.cpu.kernels import KernelLora, Kernels
from infer_engines.backends.native.cpu.linears import Linears
from infer_engines.backends.native.cpu.recurrent import RecurrentKernels
from infer_engines.backends.native.fusions.modules import Fusions
from infer_engines.backends.native.int8_matrix import Int8Matrix
from infer_engines.backends.native.runner import Runner
from infer_engines.backends.native.scheduler import Sequence, Span
from infer_engines.backends.native.window import FULL, Window
from infer_engines.lora import Lora
from infer_engines.models.local import LocalModel
from tests.support import models, oracle, recurrent
from tests.support.attention import SCALE, WINDOWS, assert_attends, textbook
from tests.support.engines import probe

NARROWER = ["-mno-avx512f", "-mno-avx"] if platform.machine() == "x86_64" else []
CLOSE = {torch.float32: {"atol": 2e-5, "rtol": 2e-6}, torch.bfloat16: {"atol": 1e-4, "rtol": 2**-8}}


@pytest.fixture(scope="module", params=itertools.product(["-g0", *NARROWER], CLOSE), ids=str)
def kernels(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "FLAGS", (*build.FLAGS, request.param[0], "-Wall", "-Werror"))
        return Kernels(request.param[1])


def noise(kernels, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(kernels.dtype)


def assert_close(found, expected):
    torch.testing.assert_close(found.double(), expected, **CLOSE[found.dtype])


@pytest.mark.parametrize(("columns", "depth"), [(1, 32), (37, 96), (64, 1600)])
def test_linear(kernels, columns, depth):
    (weight, gate), (bias, gate_bias) = noise(kernels, 2, columns, depth) / depth**0.5, noise(kernels, 2, columns)
    x = noise(kernels, 1, 133, depth)
    whole, expected = kernels.linear(x, weight, bias), functional.linear(x.double(), weight.double(), bias.double())
    assert_close(whole, expected)
    for rows in range(1, 10):
        assert torch.equal(kernels.linear(x[:, -rows:], weight, bias), whole[:, -rows:]), "the batch changes a row"
    gates = functional.silu(functional.linear(x.double(), gate.double(), gate_bias.double()))
    assert_close(kernels.linear(x, weight, bias, gate, gate_bias), gates * expected)
    with pytest.raises(ValueError, match="cannot multiply"):
        kernels.linear(x[..., 1:], weight, None)


def random_lora(columns, depth, rank, scale):
    generator = torch.Generator().manual_seed(rank)
    down, up = torch.randn(rank, depth, generator=generator), torch.randn(columns, rank, generator=generator)
    return Lora(down / depth**0.5, up / rank**0.5, None, scale, transposed=False)


@pytest.mark.parametrize(("columns", "depth", "rank"), [(1, 32, 1), (37, 96, 7), (64, 1600, 16), (48, 64, 35)])
def test_linear_with_a_lora(kernels, columns, depth, rank):
    (weight, gate), bias = noise(kernels, 2, columns, depth) / depth**0.5, noise(kernels, columns)
    lora, gate_lora = random_lora(columns, depth, rank, 0.5), random_lora(columns, depth, rank + 13, -0.25)
    x, operand = noise(kernels, 1, 133, depth), KernelLora(lora)

    def update(lora):
        return lora.scale * x.double() @ lora.down.double().T @ lora.up.double().T

    whole, plain = kernels.linear(x, weight, bias, lora=operand), kernels.linear(x, weight, bias)
    assert_close(whole, expected := functional.linear(x.double(), weight.double(), bias.double()) + update(lora))
    for rows in range(1, 10):
        assert torch.equal(kernels.linear(x[:, -rows:], weight, bias, lora=operand), whole[:, -rows:])
    gates = functional.silu(x.double() @ gate.double().T + update(gate_lora))
    assert_close(kernels.linear(x, weight, bias, gate, None, operand, KernelLora(gate_lora)), gates * expected)
    assert_close(kernels.add_lora_(plain.clone(), x, operand), plain.double() + update(lora))
    with pytest.raises(ValueError, match="cannot multiply"):
        kernels.add_lora_(plain, x[..., 1:], operand)


@pytest.mark.parametrize(("columns", "depth"), [(1, 32), (37, 96), (19, 4128)])
def test_linear_in_8_bits(kernels, columns, depth):
    weight, bias, x = noise(kernels, columns, depth) / depth**0.5, noise(kernels, columns), noise(kernels, 140, depth)
    weight[1:2] = 0
    copy, gate = (Int8Matrix.empty_like(weight).quantize_(each) for each in (weight, weight.flip(0)))
    exact = copy.values.double() * copy.scales.repeat_interleave(64, 1)[:, :depth]
    for errors, group in zip((exact - weight).split(64, 1), weight.double().split(64, 1), strict=True):
        assert (errors.abs() <= group.abs().amax(1, keepdim=True) / 253).all()
    # 217 divides 32767, so these lose nothing in 16 bits. Each row has a scale of its own.
    x = ((x.double() * 217 / x.abs().amax(1, keepdim=True)).round() / 2 ** (6 + torch.arange(140)[:, None] % 3)).to(x)
    expected = functional.linear(x.double(), exact, bias.double())
    for rows in (1, 2, 3, 140):
        assert_close(kernels.linear(x[:rows], copy, bias), expected[:rows])
    assert_close(kernels.linear(x, copy, bias, gate), functional.silu(x.double() @ exact.flip(0).T) * expected)


def test_linear_rounds_as_torch_does(kernels):
    x = torch.zeros(7, 32, dtype=kernels.dtype)
    x[:, 0] = torch.tensor([1, 1 + 2**-7, -1, -1 - 2**-7, 3, torch.inf, torch.nan])
    x[:, 1] = torch.tensor([2**-8, 2**-8, -(2**-8), -(2**-8), 0.01, 0, 0])  # the first four make ties
    found = kernels.linear(x, torch.ones(17, 32, dtype=kernels.dtype), None)
    expected = x.float().sum(1, keepdim=True).to(kernels.dtype).expand(-1, 17)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_gate_over_the_whole_range(kernels):
    x = torch.zeros(9, 32, dtype=kernels.dtype)
    x[:, 0], x[:, 1] = torch.tensor([-1e30, -200, -87.5, -3, 0, 3, 200, 1e30, torch.nan]), 1
    gate, weight = torch.eye(2, 32, dtype=kernels.dtype).split(1)
    found = kernels.linear(x, weight, None, gate)[:, 0].double()
    torch.testing.assert_close(found, functional.silu(x[:, 0].double()), equal_nan=True, **CLOSE[kernels.dtype])


@pytest.mark.parametrize("is_gated", [False, True])
def test_rms_norm(kernels, is_gated):
    (x, gate), weight = noise(kernels, 2, 200, 96), noise(kernels, 96)
    expected = functional.rms_norm(x.double(), [96], weight.double() + 1, 0.1)
    found = kernels.rms_norm(x, weight, 1.0, 0.1, gate if is_gated else None)
    assert_close(found, expected * functional.silu(gate.double()) if is_gated else expected)


def test_experts(kernels):
    """The first expert has more tokens than fit in a panel, and the last has none."""
    gate_up, down = noise(kernels, 6, 2 * 32, 96) / 10, noise(kernels, 6, 96, 32) / 6
    x, shares = noise(kernels, 150, 96), noise(kernels, 150, 3)
    chosen = functional.pad(1 + noise(kernels, 150, 4).topk(2).indices, (1, 0))
    gate, up = torch.einsum("tkiw,tw->tki", gate_up.double()[chosen], x.double()).chunk(2, -1)
    expected = torch.einsum("tkwi,tki,tk->tw", down.double()[chosen], functional.silu(gate) * up, shares.double())
    whole = kernels.experts(x, chosen, shares, gate_up, down)
    # Like transformers, it rounds each expert's activations and result.
    assert ((whole - expected).norm(dim=1) < 4 * torch.finfo(kernels.dtype).eps * expected.norm(dim=1)).all()
    for rows in (1, 2, 7):
        alone = kernels.experts(x[-rows:], chosen[-rows:].int(), shares[-rows:], gate_up, down)
        assert torch.equal(alone, whole[-rows:]), "the batch changes a row"

    chosen[0, 1], chosen[1, 2] = 6, -1
    with_strays = kernels.experts(x, chosen, shares, gate_up, down)
    assert with_strays[:2].isnan().all()
    assert torch.equal(with_strays[2:], whole[2:])
    with pytest.raises(ValueError, match="cannot send"):
        kernels.experts(x[1:], chosen, shares, gate_up, down)


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize("sizes", recurrent.SIZES, ids=str)
def test_delta_rule(kernels, sizes, by_channel):
    recurrent.assert_follows_delta_rule(RecurrentKernels(kernels).delta_rule_, sizes, kernels.dtype, by_channel)


def test_state_space_step(kernels):
    state, x, (b, c) = noise(kernels, 3, 6, 21, 48).float(), noise(kernels, 3, 6, 21), noise(kernels, 2, 3, 2, 48)
    decay, (b_by_head, c_by_head) = noise(kernels, 3, 6).sigmoid(), torch.stack([b, c]).double().repeat_interleave(3, 2)
    expected = state.double() * decay[..., None, None] + x[..., None] * b_by_head[:, :, None]
    found = RecurrentKernels(kernels).state_space_step_(state, x, decay, b, c)
    assert_close(state, expected)
    assert_close(found, (expected * c_by_head[:, :, None]).sum(-1))


@pytest.mark.parametrize(("taps", "is_plain"), [(4, False), (3, True), (1, False)])
def test_convolution_step(kernels, taps, is_plain):
    tokens, weight = noise(kernels, 90, 48, taps + 1), noise(kernels, 48, taps)
    window, bias = tokens[..., :-1].clone(), None if is_plain else noise(kernels, 48)
    found = RecurrentKernels(kernels).convolve_token_(window, tokens[..., -1:], weight, bias, not is_plain)
    expected = (tokens[..., 1:].double() * weight).sum(-1, keepdim=True)
    assert_close(found, expected if is_plain else functional.silu(expected + bias[:, None]))
    assert torch.equal(window, tokens[..., 1:])


@pytest.mark.parametrize("window", [FULL, Window(sliding=1), Window(sliding=270), Window(chunk=275)])
@pytest.mark.parametrize(
    ("sizes", "softcap", "has_sinks"),
    [((6, 2, 64, 64), None, True), ((2, 2, 80, 80), 1.5, False), ((70, 1, 16, 16), 50.0, True)],
)
def test_attention(kernels, sizes, softcap, has_sinks, window):
    assert_attends(kernels.attend, LayerShape(*sizes, kernels.dtype, softcap, has_sinks), window, length=301)


@pytest.mark.parametrize("window", [FULL, Window(sliding=300)])
def test_attention_of_a_row_depends_on_nothing_else(kernels, window):
    """Eleven samples of one prompt end in three splits of the keys. Each is also run alone, and as a prefill."""
    shape, prompt, lengths = LayerShape(10, 2, 32, 32, kernels.dtype), 15 * BLOCK_SIZE, range(241, 600, 35)
    query, key, value = (noise(kernels, len(lengths), heads, 600, 32) for heads in (10, 2, 2))
    value = value.flip(2)
    key[:, :, :prompt], value[:, :, :prompt] = key[0, :, :prompt].clone(), value[0, :, :prompt].clone()
    tables = [[*range(15), *range(15 + 23 * which, 38 + 23 * which)] for which in range(len(lengths))]
    sequences = [Sequence([0] * 600, 0, blocks=table) for table in tables]
    cache = KVCache([shape], tables[-1][-1] + 1, torch.device("cpu"))
    cache.allocate()
    cache.layers[0].fill_(torch.nan)
    runner = Runner(cache, kernels.attend)

    def attend(pieces, threads):
        spans = [Span(sequences[which], start, end, end, []) for which, start, end in pieces]
        inputs = (torch.cat([each[which, :, a:b] for which, a, b in pieces], 1)[None] for each in (query, key, value))
        options = {"scaling": SCALE, "sliding_window": window.sliding}
        with mock.patch("torch.get_num_threads", return_value=threads):
            return runner.attention(spans, runner.packer.pack(spans)).attend(nn.Identity(), *inputs, options)[0]

    prefilled = torch.stack([attend([(which, 0, end)], 1)[-1] for which, end in enumerate(lengths)])
    for which, end in enumerate(lengths):
        expected = textbook(*(each[which, :, :end] for each in (query, key, value)), window, None, None)[:, -1]
        assert_close(prefilled[which], expected)
    decodes = [(which, end - 1, end) for which, end in enumerate(lengths)]
    for threads in (1, 5):
        assert torch.equal(attend(decodes, threads), prefilled)
        assert torch.equal(torch.cat([attend([piece], threads) for piece in decodes]), prefilled)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(("value_dim", "softcap", "has_sinks"), [(8, 1.5, False), (8, 1.5, True), (24, None, True)])
def test_plain_attention(value_dim, softcap, has_sinks, window):
    assert_attends(None, LayerShape(6, 2, 24, value_dim, torch.float32, softcap, has_sinks), window)


def fused_in(model):
    """The kinds of module that get a kernel."""
    local, kernels = LocalModel(model, torch.device("cpu"), torch.float32, shared=True), Kernels(torch.float32)
    Linears(local, kernels, packs=False).use_in_(view := local.view())
    Fusions(CpuKernelSet(kernels)).use_in_(view)
    assert not any("forward" in vars(module) for module in model.modules())
    fused = {type(module).__name__ for module in view.modules() if "forward" in vars(module)}
    return {part for part in ("Norm", "MLP", "Attention") if any(name.endswith(part) for name in fused)}


@pytest.mark.parametrize(
    ("model_type", "parts"),
    [
        ("llama", {"Norm", "MLP", "Attention"}),
        ("qwen3", {"Norm", "MLP", "Attention"}),
        ("gemma3_text", {"Norm", "Attention"}),  # its gate is a GELU
        ("gpt2", set()),
    ],
)
def test_what_is_fused(model_type, parts):
    assert fused_in(models.small(model_type)) == parts


def test_lookalikes_keep_their_own_forward(load):
    model = models.small()
    mlp, norm = type(model.model.layers[0].mlp), type(model.model.norm)

    class ClampedMLP(mlp):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=50))

    class CentredNorm(norm):
        def forward(self, x):
            return super().forward(x - x.mean(-1, keepdim=True))

    for module in model.modules():
        module.__class__ = {mlp: ClampedMLP, norm: CentredNorm}.get(type(module), type(module))
    assert fused_in(model) == {"Attention"}
    oracle.assert_matches(model, probe(load(model, kernels=True)))


def test_dropped_weights_do_not_wait_for_the_garbage_collector(load):
    gc.disable()
    try:
        engine = load(models.small(), share_weights=False, kernels=True, graphs=True)
        probe(engine)
        weights = [weakref.ref(weight) for weight in engine.core.backend._model.view().parameters()]
        engine.sleep(2)
        assert not [weight().shape for weight in weights if weight() is not None]
    finally:
        gc.enable()


def test_fusion_follows_later_changes(load, monkeypatch):
    class Swish(nn.Module):
        slope = 1.0

        def forward(self, x):
            return x * (self.slope * x).sigmoid()

    model = models.small()
    mlp = model.model.layers[1].mlp
    mlp.act_fn = Swish()
    engine = load(model, kernels=True)
    probe(engine)
    with nn.modules.module.register_module_forward_hook(lambda layer, _, out: 2 * out if type(layer) is Swish else out):
        oracle.assert_matches(model, probe(engine))
    mlp.act_fn.slope = 1.7
    oracle.assert_matches(model, probe(engine))
    monkeypatch.setattr(type(mlp), "forward", lambda self, x: self.down_proj(self.gate_proj(x) * self.up_proj(x)))
    oracle.assert_matches(model, probe(engine))


@pytest.mark.parametrize("kernels", [True, False])
def test_callers_autocast_does_not_reach_the_engine(load, kernels):
    with torch.autocast("cpu", torch.bfloat16):
        responses = probe(load(model := models.small(), kernels=kernels))
    oracle.assert_matches(model, responses)


@pytest.mark.parametrize("matmul", ["kernel", "torch", "transposed", "oneDNN", "packed"])
@pytest.mark.parametrize("model_type", ["qwen2", "gpt2"])
def test_whichever_matmul_is_fastest(load, monkeypatch, matmul, model_type):
    """It is the fastest only at some numbers of rows."""
    monkeypatch.setattr("infer_engines.backends.native.cpu.linears._MIN_TUNED_SIZE", 0)
    timings = {
        name: [1, 9, 1, 1, 9] if name == matmul else [5] * 5
        for name in ("kernel", "torch", "transposed", "oneDNN", "packed")
    }
    monkeypatch.setattr(matmuls, "timings_of", lambda names, *_: {name: timings[name] for name in names})
    model = models.small(model_type)
    with torch.no_grad():
        for name, bias in model.named_parameters():
            bias += torch.linspace(-1, 1, bias.shape[-1]) * name.endswith("bias")
    engine = load(model, share_weights=False, kernels=True)
    oracle.assert_matches(model, probe(engine))
    engine.update_weights(model := models.small(model_type, seed=1))
    oracle.assert_matches(model, probe(engine))


def test_matmuls_are_benchmarked_once_for_a_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(matmuls, "_BENCHMARK_BYTES", 2**16)
    calls = []

    def timings():
        monkeypatch.setattr(matmuls, "_timings", {})
        calls.clear()
        return matmuls.timings_of({"matmul": lambda *_: calls.append(1)}, torch.Size([32, 32]), torch.float32)

    assert timings() == timings()
    assert not calls
    [path] = (tmp_path / "swiftlite").iterdir()
    for damaged in ("", "[]", '{"matmul": {"1": null}}'):
        path.write_text(damaged)
        assert len(timings()["matmul"]) == len(matmuls.ROWS)
        assert calls


FAULTS = {
    "attend": lambda attend: lambda *given: attend(*given[:-1], given[-1]._replace(window=FULL)),
    "rotate": lambda rotate: lambda self, x, cos, sin: rotate(self, x, cos, -sin),
    "rms_norm": lambda norm: lambda *arguments: norm(*arguments) * torch.nan,
}


@pytest.mark.parametrize("name", FAULTS)
def test_wrong_kernel_is_caught_at_load(load, monkeypatch, caplog, name):
    monkeypatch.setattr(Kernels, name, FAULTS[name](getattr(Kernels, name)))
    oracle.assert_matches(model := models.small("gemma3_text", sliding_window=30), probe(load(model)))
    assert "runs as with kernels=False" in caplog.text


def test_parameter_that_a_kernel_cannot_read(load):
    model = models.small(intermediate_size=40)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.T.contiguous().T)
    oracle.assert_matches(model, probe(load(model, kernels=True)))

"""Each replacement of an operator gives torch's value, and a row's bits whatever rows and threads are beside it."""

import threading

import pytest
import torch
from torch.nn import functional as f
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from infer_engines.backends.native.cpu.invariant import CpuOperators
from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.deterministic.formulas import FORMULAS
from infer_engines.backends.native.deterministic.mode import InvariantMode, NotInvariantError
from infer_engines.backends.native.deterministic.sampling import InvariantSampling
from infer_engines.sampling.kernels import SamplingKernels

ROWS, WIDTH = 150, 134


def like(x, *shape):
    """The same values in each dtype."""
    return (torch.randn(shape, generator=torch.Generator().manual_seed(1)) / 4).bfloat16().to(x.dtype)


def complex_product(x):
    wide = x if x.dtype is torch.float64 else x.float()
    pairs = torch.view_as_complex(wide.unflatten(1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(wide[:, ::2].abs(), wide[:, 1::2]) * 0.7).to(x.dtype)


def attention(x):
    heads, mask = x[:, :128].view(-1, 2, 4, 16) / 4, torch.ones(4, 4, dtype=torch.bool).tril()
    return f.scaled_dot_product_attention(heads, heads.flip(2), heads, mask)


# Each takes [rows, WIDTH], and keeps the rows apart.
OPERATORS = {
    **{name: getattr(torch, name) for name in ["exp", "expm1", "sin", "cos", "tanh", "sigmoid", "erf", "square"]},
    **{name: lambda x, name=name: getattr(x.abs(), name)() for name in ["log", "log1p", "sqrt", "rsqrt"]},
    **{name: getattr(f, name) for name in ["silu", "gelu", "softplus", "logsigmoid", "normalize"]},
    "gelu tanh": lambda x: f.gelu(x, approximate="tanh"),
    "cube": lambda x: x**3,
    "power": lambda x: x.abs() ** -0.5,
    "power of a number": lambda x: 1.5**x,
    "in place": lambda x: x.clone().add_(x.flip(1), alpha=0.3),
    "sub": lambda x: x.sub(x.flip(1), alpha=0.3),
    "addcmul": lambda x: x.addcmul(x, x.flip(1), value=0.3),
    "complex": complex_product,
    "sum": lambda x: x.view(len(x), -1, 2).sum(1),
    "mean": lambda x: x.mean(-1, keepdim=True),
    "var": lambda x: x.var(-1, unbiased=False),
    "std": lambda x: x.std(-1),
    "cumsum": lambda x: x.cumsum(1),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: f.layer_norm(x, [WIDTH], like(x, WIDTH), like(x, WIDTH)),
    "rms_norm": lambda x: f.rms_norm(x, [WIDTH], like(x, WIDTH), 1e-6),
    "float64": lambda x: (x.double().cos() + 2 ** x.double().sin()).to(x.dtype),
    "index_add": lambda x: x.index_add(1, torch.arange(WIDTH) % 50, x, alpha=0.5),
    "linear": lambda x: f.linear(x, like(x, 75, WIDTH), like(x, 75)),
    "linear of whole vectors": lambda x: f.linear(x[:, :128], like(x, 75, 128)),
    "addmm": lambda x: torch.addmm(like(x, 130), x, like(x, WIDTH, 130)),
    "scaled addmm": lambda x: torch.addmm(x, x, like(x, WIDTH, WIDTH), beta=0.5, alpha=2),
    "weight first": lambda x: (like(x, 80, WIDTH) @ x.T).T,
    "vector": lambda x: x @ like(x, WIDTH),
    "einsum": lambda x: torch.einsum("thd,hde->the", x.view(len(x), 2, -1), like(x, 2, WIDTH // 2, 9)),
    "depthwise": lambda x: f.conv1d(x.view(len(x), 2, -1), like(x, 2, 1, 4), like(x, 2), padding=3, groups=2),
    "patches": lambda x: f.conv2d(x[:, :128].view(-1, 2, 8, 8), like(x, 6, 1, 2, 3), like(x, 6), 2, 1, (2, 1), 2),
    "pooling": lambda x: f.avg_pool2d(x[:, :128].view(-1, 2, 8, 8), 3, 2),
    "attention": attention,
}


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(scope="module")
def mode(dtype):
    return InvariantMode(CpuOperators(Kernels(dtype)))


@pytest.mark.parametrize("name", OPERATORS)
@torch.inference_mode()
def test_operator(name, mode, dtype):
    x = (3 * torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))).to(dtype)
    with mode:
        whole, parts = OPERATORS[name](x), [OPERATORS[name](part) for part in x.split([1, 2, 7, 16, 49, 75])]
    assert torch.equal(whole, torch.cat(parts))
    exact = OPERATORS[name](x.double())
    assert (whole.dtype, whole.shape) == (dtype, exact.shape)
    scale = exact.abs() + exact.abs().median()
    ours, torchs = (((each - exact).abs() / scale).max() for each in (whole, OPERATORS[name](x)))
    assert ours <= max(2 * torchs, (8 if dtype is torch.float32 else 2) * torch.finfo(dtype).eps)


@torch.inference_mode()
def test_grouped_matmul(mode, dtype):
    x, sizes = like(torch.empty(0, dtype=dtype), 70, 48), [3, 0, 60, 7]
    weights, ends = like(x, 4, 80, 48).mT, torch.tensor(sizes).cumsum(0).int()
    with mode:
        found = torch._grouped_mm(x, weights, ends)
        assert torch.equal(found, torch.cat([rows @ each for rows, each in zip(x.split(sizes), weights, strict=True)]))


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.sigmoid, torch.erf, f.softplus])
@torch.inference_mode()
def test_extreme_values(mode, function):
    x = torch.tensor([-torch.inf, -1e30, -100, 0, 1e-20, 88.5, 100, 1e30, torch.inf, torch.nan])
    with mode:
        found = function(x)
    torch.testing.assert_close(found, function(x), rtol=1e-6, atol=2e-7, equal_nan=True)


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.prod(),
        lambda x: x.double().sum(),
        lambda x: x.index_put((torch.tensor([0, 0]),), x[:2], accumulate=True),
        lambda x: x.scatter_add(0, torch.tensor([0, 0]), x),
        lambda x: x + torch.rand(4),
    ],
)
@torch.inference_mode()
def test_other_operators_are_refused(mode, compute):
    with mode, pytest.raises(NotInvariantError, match="the model calls aten"):
        compute(torch.ones(4))


def test_other_threads_do_not_see_the_mode(mode):
    """torch.compile does nothing while this flag is set."""
    seen = []
    with mode:
        (thread := threading.Thread(target=lambda: seen.append(is_in_torch_dispatch_mode()))).start()
        thread.join()
    assert seen == [False]


@pytest.mark.parametrize("count", [1, 3, 20, 500])
def test_tied_values_come_by_id(count):
    logits = torch.randn(6, 500, generator=torch.Generator().manual_seed(0)).mul(2).round()
    logits[0, 7:] = -torch.inf
    for topk in (InvariantSampling(SamplingKernels()).topk, FORMULAS["topk"]):  # the second is a router's on CUDA
        values, ids = topk(logits, count)
        assert ids.tolist() == [sorted(range(500), key=lambda at: -row[at])[:count] for row in logits.tolist()]
        assert torch.equal(values, logits.gather(1, ids))

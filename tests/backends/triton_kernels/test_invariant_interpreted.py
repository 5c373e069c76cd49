"""The batch-invariant kernels and the int8 matmul under Triton's interpreter. It has no bfloat16."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from infer_engines.backends.native.attention import splits
from infer_engines.backends.native.attention.kv_cache import LayerShape
from infer_engines.backends.native.cpu.invariant import CpuOperators
from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.cuda import attention, attention_plan, int8
from infer_engines.backends.native.cuda.invariant import TritonOperators
from infer_engines.backends.native.cuda.sampling import TritonSampling
from infer_engines.backends.native.deterministic.sampling import InvariantSampling
from infer_engines.backends.native.fusions import matching
from infer_engines.backends.native.startup import invariance_checks, kernel_selection, self_test
from infer_engines.backends.native.window import FULL, Window
from swiftlite import InferRequest, UnsupportedError
from tests.backends.triton_kernels.test_fusions_interpreted import SMALL, as_on_cuda  # noqa: F401
from tests.backends.triton_kernels.test_splits_interpreted import launch_of_attention, launches  # noqa: F401
from tests.support import drafts, oracle
from tests.support import invariant_kernels as checks
from tests.support.architectures import tiny_of
from tests.support.engines import rollout
from tests.support.shared_prefixes import Layer, assert_step, group, tree

NARROW = LayerShape(4, 1, 16, 16, torch.float32)
SPLIT = 128
# Prefixes that end inside a split and at its edge, and a prefill across one.
STEP = (range(127, 129), (150, 160, (256, 257, 400)))

in_each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def ordered_dots(monkeypatch):
    checks.order_interpreted_dots(monkeypatch)


@pytest.fixture
def short_splits(monkeypatch):
    for module in (attention, attention_plan):
        monkeypatch.setattr(module, "SPLIT", SPLIT)


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        (LayerShape(3, 1, 24, 8, torch.float16, 1.5), Window(chunk=258)),
        (LayerShape(7, 1, 16, 16, torch.float32, has_sinks=True), Window(sliding=200)),
    ],
)
def test_attention(short_splits, shape, window):
    assert checks.attention_differs(checks.attend, shape, tree(*STEP), window) == []


def test_default_attention_depends_on_the_step(short_splits):
    assert checks.attention_differs(attention.attend, NARROW, tree((90, 100, 200)), FULL) == ["alone", "in a prefill"]


def test_attention_has_the_same_bits_in_any_workspace(short_splits, launches, monkeypatch):  # noqa: F811
    """A small one stands for a step with many long sequences."""
    layer, spans = Layer(checks.attend, NARROW, 60), tree((128, 140, (384, 390, 530)))
    inputs, _ = layer.prepare(spans)
    results = []
    for parts, counts in [(18, [2, 4, 5]), (12, [1, 2, 3]), (5, [1, 1, 1])]:
        for module in (splits, attention_plan):
            monkeypatch.setattr(module, "PARTS_IN_ALL", parts)
        launches.clear()
        results.append(layer.attend(layer.runner.packer.pack(spans), inputs))
        assert launch_of_attention(launches)[1]["part_counts"].tolist() == counts
    assert all(torch.equal(results[0], each) for each in results)


def test_whole_splits_of_a_prefix_are_read_together(launches):  # noqa: F811
    assert_step(checks.attend, NARROW, tree(group(600, 620, n=3)))
    _, arguments = launch_of_attention(launches)
    segments = arguments["segments"][: arguments["segment_count"], 1:4].tolist()
    assert sorted(segments) == [*[[1, 512, 620]] * 3, [3, 0, 512]]  # tokens, first key and end


@pytest.mark.parametrize(
    ("sizes", "dtype"), [((290, 40, 70), torch.float32), ((70, 150, 40), torch.float16)], ids=["float32", "float16"]
)
def test_linear(sizes, dtype):
    checks.assert_linear(*sizes, dtype)


@in_each_dtype
def test_matmuls(dtype):
    checks.assert_matmul(dtype)
    checks.assert_grouped_matmul(dtype)


@pytest.mark.parametrize(("width", "dtype"), [(3, torch.float32), (80, torch.float16), (1100, torch.float32)])
def test_sums_and_norms(width, dtype):
    checks.assert_sums_and_norms(width, dtype)


@pytest.mark.parametrize(("rows", "dtype"), [(17, torch.float32), (3, torch.float16), (70, torch.float16)])
def test_int8_linear(rows, dtype):
    checks.assert_int8_linear(rows, 140 if dtype is torch.float32 else 300, 70, dtype)


def test_int8_linear_checks_what_it_would_read():
    x, weight, scales = torch.ones(2, 8), torch.ones(4, 8, dtype=torch.int8), torch.ones(4, 1)
    assert int8.linear(x[:0], weight, scales, None).shape == (0, 4)
    for arguments in (x[:, :7], weight, scales, None), (x, weight, scales[:3], None), (x, weight, scales, x[0]):
        with pytest.raises(ValueError, match="cannot multiply"):
            int8.linear(*arguments)
    with pytest.raises(ValueError, match="matrix of int8"):
        int8.linear(x, weight.float(), scales, None)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, for log(0) and a hash that wraps round
def test_draws_and_scores_pass_the_self_test():
    info = SimpleNamespace(tokenizer=SimpleNamespace(eos_token_id=None, pad_token_id=None))
    kernels = InvariantSampling(TritonSampling(invariant=True))
    invariance_checks.compare_sampling_bits(kernels, info, torch.float16, torch.device("cpu"))


def test_tensor_on_another_device_is_refused():
    with pytest.raises(UnsupportedError, match="sums floats on cpu"):
        checks.operators_on("cuda").sum_rows(torch.ones(2, 2))


@pytest.fixture
def pointwise_as_on_cuda(monkeypatch):
    """A GPU computes each element alike, as the C kernels do and torch on a CPU does not."""
    monkeypatch.setattr(TritonOperators, "pointwise", CpuOperators(Kernels(torch.float32)).pointwise)


@pytest.mark.usefixtures("as_on_cuda", "pointwise_as_on_cuda")
def test_engine_with_both_options(load, launches, monkeypatch):  # noqa: F811
    """The CPU's recorder stands in for CUDA's, and the C sampler for Triton's."""
    monkeypatch.setattr(invariance_checks, "compare_attention_bits", lambda *arguments: None)  # slow, and as above
    monkeypatch.setattr(self_test, "compare_logits", lambda *arguments: None)  # the oracle does that below
    # On a GPU, the operators would refuse this trial's tensors, which are the CPU's.
    monkeypatch.setattr(matching, "rotates_halves", lambda *arguments: _get_current_dispatch_mode() is None)
    drafts.force(monkeypatch, [0, 2, 2])  # with overlap, the first step that would draft only reads
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_attention_heads": 2, "num_local_experts": 2}
    model = tiny_of("qwen3_moe", **SMALL, **sizes)
    engine = load(model, deterministic=True, draft_model="self", graphs=True, max_model_len=8, max_num_seqs=4)
    requests, config = [InferRequest(token_ids=ids) for ids in ([30, 41, 52], [63, 24])], rollout(max_tokens=4)
    oracle.assert_matches(model, responses := engine.infer(requests, config))
    assert engine.stats().accepted_tokens
    assert engine.stats().graph_replays
    assert any(arguments.get("scales") is not None for _, _, arguments in launches)
    assert all(arguments["cosines"] is not None for name, _, arguments in launches[-30:] if name == "store_kernel")
    prompt, choice = responses[0].prompt_token_ids, responses[0].choices[0]
    assert engine.score([prompt + choice.token_ids], start=len(prompt)) == [choice.token_logprobs]


@pytest.mark.usefixtures("as_on_cuda")
def test_hybrid_is_refused_beside_kernels_of_other_packages(load, monkeypatch):
    monkeypatch.setattr(kernel_selection, "find_spec", lambda name: name in ("triton", "fla"))
    with pytest.raises(UnsupportedError, match="recurrent layers on fla"):
        load(tiny_of("qwen3_5_text"), deterministic=True)

"""Split keys and shared prefixes under Triton's interpreter, which also counts what the kernels load."""

from collections import Counter

import pytest
import torch
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder

from infer_engines.backends.native.attention import splits
from infer_engines.backends.native.attention.kv_cache import KVCache, LayerShape
from infer_engines.backends.native.attention.metadata import Bucket, GraphPacker
from infer_engines.backends.native.cpu.recorder import CpuRecorder
from infer_engines.backends.native.cuda import attention, attention_plan
from infer_engines.backends.native.cuda.attention import attend
from infer_engines.backends.native.runner import Runner
from infer_engines.backends.native.startup.attention_checks import compare_attention
from infer_engines.backends.native.startup.verdicts import MismatchError
from infer_engines.backends.native.window import FULL, Window
from tests.backends.triton_kernels.recording import record_launches
from tests.support.shared_prefixes import MIXED, Layer, assert_step, group, slots_of, tree

CPU = torch.device("cpu")
QWEN3_8B = LayerShape(32, 8, 128, 128, torch.float16)
ONE_HEAD = LayerShape(4, 1, 128, 128, torch.float16)  # an eighth of it
NARROW = LayerShape(4, 1, 16, 16, torch.float32)


@pytest.fixture
def launches(monkeypatch):
    found, run = [], InterpretedFunction.run

    def note(kernel, *arguments, **options):
        found.append((kernel.fn.__name__, options["grid"], dict(zip(kernel.arg_names, arguments, strict=False))))
        return run(kernel, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "run", note)
    return found


def launch_of_attention(launches):
    return next(rest for name, *rest in launches if name == "attend_kernel")


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        (LayerShape(6, 2, 24, 8, torch.float32, 1.5, has_sinks=True), FULL),
        (LayerShape(7, 1, 16, 16, torch.float16), Window(sliding=600)),
        (LayerShape(20, 1, 16, 16, torch.float32, has_sinks=True), Window(chunk=570)),
    ],
)
def test_mixed_step(shape, window):
    assert_step(attend, shape, tree(*MIXED), window)


def test_few_long_sequences_are_right():
    assert_step(attend, ONE_HEAD, tree(*[16_000] * 4))


def _but_for(names, run):
    return lambda executor, *a, **k: None if executor.fn.__name__ in names else run(executor, *a, **k)


def test_few_long_sequences_fill_a_gpu(launches, monkeypatch):
    """The plan is real. The rest of it is the test above eight times over, so it is not run."""
    monkeypatch.setattr(GridExecutor, "__call__", _but_for({"attend_kernel", "merge_kernel"}, GridExecutor.__call__))
    layer, spans = Layer(attend, QWEN3_8B, 4000), tree(*[16_000] * 4)
    heads = [torch.zeros(1, count, 4, 128, dtype=QWEN3_8B.dtype) for count in (32, 8, 8)]
    layer.attend(layer.runner.packer.pack(spans), heads)

    (kv_heads, programs), arguments = launch_of_attention(launches)
    segments = arguments["segments"][: arguments["segment_count"]]
    assert sorted(segments[:, 2].tolist()) == sorted([*range(0, 16_000, 512)] * 4)
    assert kv_heads * min(programs, len(segments)) == 1024  # an H100 has 132 multiprocessors


@pytest.mark.parametrize(
    "branches",
    [
        pytest.param([group(300, 2000)], id="prompt 300"),
        pytest.param([group(1000, 2000)], id="prompt 1000"),
        pytest.param([group(1800, 2000)], id="prompt 1800"),
        pytest.param([(1000, *[group(1700, 2000)] * 4)], id="system prompt"),
    ],
)
def test_shared_prefix_is_read_once(branches, monkeypatch, record_property):
    """Every load of every kernel counts, against that of each distinct key and value once."""
    loaded, load = Counter(), InterpreterBuilder.create_masked_load

    def counted(builder, pointers, mask, *rest):
        result = load(builder, pointers, mask, *rest)
        loaded["bytes"] += int((mask.data & (pointers.data > 0)).sum()) * result.data.itemsize
        return result

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    assert_step(attend, ONE_HEAD, spans := tree(*branches))
    least = len(torch.cat([*map(slots_of, spans)]).unique()) * ONE_HEAD.bytes_per_token
    record_property("times the least", loaded["bytes"] / least)
    assert least <= loaded["bytes"] <= 1.2 * least


@pytest.mark.parametrize("parts", [5, 18, 24, 48])
def test_workspace_is_bounded(parts, launches, monkeypatch):
    """A small one stands for a step with many long sequences, whose tree is also deeper than its share allows."""
    for module in (splits, attention_plan):
        monkeypatch.setattr(module, "PARTS_IN_ALL", parts)
    monkeypatch.setattr(attention_plan, "SPLIT", 64)
    assert_step(attend, NARROW, tree((64, 70, (128, 130, (192, 200, (320, 330, 600, 600))))))

    _, arguments = launch_of_attention(launches)
    assert arguments["parts"].nbytes + arguments["masses"].nbytes == splits.workspace_bytes(NARROW, tiles=6)
    counts = arguments["part_counts"]
    assert (arguments["first_parts"] + counts * (counts > 1)).max() <= len(arguments["parts"]) == parts


def test_more_tiles_than_a_program_looks_at(monkeypatch):
    monkeypatch.setattr(attention_plan, "_SPAN", 4)
    assert_step(attend, NARROW, tree(30, (128, group(320, 330, n=6), 200, 200)))


def test_sequence_that_shares_nothing_gets_the_same_bits_in_any_batch():
    layer, spans = Layer(attend, ONE_HEAD, 200), tree(range(20), 700, 1300)
    inputs, _ = layer.prepare(spans)
    together = layer.attend(layer.runner.packer.pack(spans), inputs)
    alone = layer.attend(layer.runner.packer.pack(spans[-1:]), [each[:, :, -1:] for each in inputs])
    assert torch.equal(together[-1:], alone)


def test_graph_follows_lengths_and_groups(monkeypatch):
    """The CPU's recorder stands in for CUDA's: it repeats each launch with the same grid and addresses."""
    record_launches(monkeypatch)
    monkeypatch.setattr(attention, "_MOST_PROGRAMS", 5)  # so that each takes several segments
    layer, bucket = Layer(attend, NARROW, 200), Bucket(tokens=32, spans=6, tile_tokens=16)
    packer = GraphPacker(layer.runner.cache, [bucket], max_model_len=1100)
    inputs, out = [torch.zeros(1, heads, 32, 16) for heads in (4, 1, 1)], torch.empty(32, 4, 16)
    batch = packer.pad(tree(2), bucket)
    replay = CpuRecorder().capture(lambda: out.copy_(layer.attend(batch, inputs)))

    for spans in (tree(group(600, 700, n=4), range(90, 110)), tree(1100, (130, 140, 530), 7), tree(range(31))):
        given, expected = layer.prepare(spans)
        for target, each in zip(inputs, given, strict=True):
            target[:, :, : len(expected)] = each
        packer.pad(spans, bucket)
        replay()
        layer.assert_close(out[: len(expected)], expected)
        assert out.isfinite().all()


def test_layers_of_a_pass_share_its_plan(launches):
    runner = Runner(KVCache([NARROW] * 3, 1, CPU), attend)
    runner.cache.allocate()
    layers = runner.attention((), runner.packer.pack(tree(1)))
    for _ in range(3):
        layers.attend(None, *(torch.zeros(1, heads, 1, 16) for heads in (4, 1, 1)), {})
    counts = Counter(name for name, _, _ in launches if name != "store_kernel")
    assert counts == {"compare_tables_kernel": 1, "cut_segments_kernel": 1, "attend_kernel": 3, "merge_kernel": 3}


def _cut_later_splits_short(plan):
    _, _, start, end, _ = plan.segments[: plan.segment_count].T
    is_later = (start > 0) & (start % splits.SPLIT == 0)
    end[is_later] = start[is_later] + 1


def _cut_shared_prefixes_short(plan):
    tile, tokens, start, end, _ = plan.segments[: plan.segment_count].T
    is_shared = (tokens > 1) & (plan.part_counts[tile] > 1)
    end[is_shared] = start[is_shared] + 1


@pytest.mark.parametrize("damage_", [_cut_later_splits_short, _cut_shared_prefixes_short])
def test_self_test_reaches_splits_and_shared_prefixes(damage_, monkeypatch):
    def damaged(*arguments):
        damage_(plan := attention_plan.make_plan(*arguments))
        return plan

    monkeypatch.setattr(attention, "make_plan", damaged)
    with pytest.raises(MismatchError):
        compare_attention(attend, ONE_HEAD, CPU)

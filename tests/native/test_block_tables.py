"""What a step sends to the device, against the sequences' own lists."""

import random

import pytest
import torch

from infer_engines import devices
from infer_engines.backends.native.attention.block_tables import BlockTables
from infer_engines.backends.native.attention.kv_cache import KVCache
from infer_engines.backends.native.attention.metadata import Packer
from infer_engines.backends.native.scheduler import Sequence, Span

CPU = torch.device("cpu")


def assert_updates(tables, lists):
    for start, blocks in zip(tables.update(lists), lists, strict=True):
        for copy in (tables.on_device, tables.on_host):
            assert copy[start : start + len(blocks)].tolist() == blocks


def test_tables_follow_any_change():
    tables, lists, draw = BlockTables(CPU), [[0] for _ in range(12)], random.Random(0)
    for step in range(500):
        index, block = draw.randrange(len(lists)), draw.randrange(-1, 5)
        match draw.randrange(4):
            case 0:
                lists[index] = [block] * draw.randint(1, 2 + step // 20)
            case 1:
                lists[index][draw.randrange(len(lists[index]))] = block
            case _:
                lists[index].append(block)
        assert_updates(tables, draw.choices(lists, k=draw.randint(1, 1 + step // 50)))


def test_change_that_was_not_sent_is_sent_again(monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError

    tables, blocks = BlockTables(CPU), [3, 4]
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):  # noqa: PT012
        patch.setattr(devices, "send", fail)
        tables.update([blocks])
    assert_updates(tables, [blocks])


def test_decode_step_sends_eight_integers_a_sequence_and_its_new_blocks(monkeypatch):
    packer, sent, send = Packer(KVCache([], 0, CPU), 16), [], devices.send
    monkeypatch.setattr(devices, "send", lambda values, device: sent.append(values) or send(values, device))
    sequences = [Sequence([0] * 2000, 0, blocks=[*range(n, n + 125)]) for n in range(256)]
    packer.pack([Span(each, 1999, 2000, 1999, []) for each in sequences])
    first = sent[-1].copy()
    for sequence in sequences[:16]:
        sequence.token_ids.append(1)
        sequence.blocks.append(7)
    packer.pack([Span(each, (end := len(each.token_ids)) - 1, end, end - 1, []) for each in sequences])
    assert sum(values.size for values in sent[2:]) == 8 * 256 + 2 * 16
    assert (sent[1] == first).all(), "a copy that is still waiting would read the next step"

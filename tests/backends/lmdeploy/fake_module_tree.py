"""Stands in for `_turbomind` from 0.14, where LMDeploy's Python builds a tree of native modules and fills them.

It computes a Llama, a Qwen3 or a Qwen3-MoE from that tree. It keeps these habits of the C++ (src/turbomind in
LMDeploy's repository), and raises `Crash` where that would end the process:
- nobody owns a new module until it is added to a parent (bind.cpp);
- weights are packed once, and an engine needs them packed (turbomind.cc);
- the warm-up tunes the GEMMs, unless it can read them from TM_GEMM_IMPORT (turbomind.cc).
"""

import contextlib
import copy
import enum
import os
import types
import weakref
from pathlib import Path

import torch
from packaging.version import Version
from torch.nn import functional

from tests.backends.lmdeploy.fake_turbomind import Crash, DataType, GenerationConfig, Request, attend

_DTYPES = {DataType.TYPE_FP16: torch.float16, DataType.TYPE_BF16: torch.bfloat16, DataType.TYPE_FP32: torch.float32}
_CONFIGS = "Attention DecoderLayer DeltaNet Engine Ffn LayerNorm Linear ModelWeight ModuleList Moe Norm"


class _Config(types.SimpleNamespace):
    data_type, tp_rank, is_expert = None, 0, False

    def __init__(self):
        self.rope = types.SimpleNamespace()

    def clone(self):
        return copy.deepcopy(self)


class _Param:
    def alloc(self, shape, data_type):
        self.type, self.tensor = data_type, torch.full(shape, torch.nan, dtype=_DTYPES[data_type])
        self.byte_size = self.tensor.nbytes
        return self

    def copy_from(self, source):
        if not source.is_contiguous() or source.nbytes != self.byte_size:
            raise Crash("the bytes do not fit")
        self.tensor.view(-1).copy_(source.reshape(-1).view(self.tensor.dtype))


class _Module:
    def __init__(self, config, unowned):
        self.config, self.params, self.children, self._unowned = copy.deepcopy(config), {}, {}, unowned

    def param(self, name):
        return self.params.setdefault(name, _Param())

    def add_child_raw(self, name, child):
        self._unowned.remove(child)
        self.children[name] = child

    def set_plan(self, plan):
        pass

    def __getitem__(self, name):
        return self.children[name] if name in self.children else self.params[name].tensor.float()

    def tensors(self, prefix):
        yield from ((prefix + name, param.tensor) for name, param in self.params.items())
        for name, child in self.children.items():
            yield from child.tensors(f"{prefix}{name}.")


class _Gemm:
    def __init__(self, model=None):
        self._model = model  # so whoever keeps it keeps the model

    def data_types(self, weight_format):
        return [DataType.TYPE_FP16, DataType.TYPE_BF16]

    def get_weight_plan(self, query):
        gate_up_block = int(query.grouped)  # experts have gate and up interleaved, as in 0.14
        return types.SimpleNamespace(
            family="fake", bridge=None, shape_constraints=((8, 1), (8, 1)), gate_up=lambda *_: gate_up_block
        )


class Model:
    def __init__(self, native, config):
        self.native, self.config, self.release = native, config, native.release
        self.roots, self.packed, self.engines, self.requests = {}, set(), set(), set()
        self.had_company = bool(native.models)
        self.has_tuned = False

    def create_context(self, index):
        pass

    def create_root(self, index):
        self.roots[index] = _Module(None, self.native.unowned)

    def root(self, index):
        return self.roots[index]

    def context(self, index):
        return contextlib.nullcontext(self)  # the native one keeps the weights' stream and allocator

    def gemm(self, index):
        return _Gemm(self)

    def attn_tp_rank(self, index):
        return index

    mlp_tp_rank = model_tp_rank = attn_tp_rank

    def ep_rank(self, index):
        return 0

    def is_dummy_node(self):
        return False

    def process_weight(self, index):
        if index in self.packed or "text_model" not in self.roots[index].children:
            raise Crash("there are no weights, or they are packed already")
        self.packed.add(index)

    def create_engine(self, index):
        if index not in self.packed or index in self.engines:
            raise Crash("the weights are not packed, or there is an engine already")
        self.engines.add(index)
        self.vocab_size = len(self.roots[0]["text_model"]["tok_embeddings"])
        if imported := os.environ.get("TM_GEMM_IMPORT"):
            Path(imported).read_bytes()
            return
        self.has_tuned = True
        if index == 0 and (exported := os.environ.get("TM_GEMM_EXPORT")):
            Path(exported).write_bytes(b"kernels")

    def create_request(self):
        if not self.engines:
            raise Crash("there is no engine")
        return Request(self)

    def get_schedule_metrics(self, index):
        if index not in self.engines:
            raise Crash("there is no engine")
        counts = "active_seqs waiting_seqs total_blocks active_blocks free_blocks cache_usage prefix_cache_hit_rate"
        return types.SimpleNamespace(scheduler_tick=1, **dict.fromkeys(counts.split(), 0))

    def tensors(self):
        """All that has reached it, on every device."""
        return {name: tensor for index, root in self.roots.items() for name, tensor in root.tensors(f"{index}.")}

    def logits(self, token_ids):
        """[tokens, vocab], in float32."""
        ranks = [self.roots[index]["text_model"] for index in sorted(self.roots)]
        hidden = torch.cat([rank["tok_embeddings"][token_ids] for rank in ranks], 1)
        for number in range(len(ranks[0]["layers"].children)):
            layers = [rank["layers"][str(number)] for rank in ranks]
            for block in (_attention, _feed_forward):
                hidden = hidden + sum(block(hidden, layer) for layer in layers)
        return torch.cat([_linear(_normed(hidden, rank["norm"]), rank["output"]) for rank in ranks], 1)


def _linear(hidden, module):
    return hidden @ module["weight"]


def _normed(hidden, norm):
    return functional.rms_norm(hidden, hidden.shape[-1:], norm["weight"], norm.config.norm_eps)


def _attention(hidden, layer):
    attention = layer["attention"]
    config = attention.config
    heads, kv_heads = config.head_num // config.tp_size, config.kv_head_num // config.tp_size
    fused = _linear(_normed(hidden, layer["attention_norm"]), attention["w_qkv"])
    query, key, value = fused.unflatten(1, (-1, config.head_dim)).transpose(0, 1).split([heads, kv_heads, kv_heads])
    if "q_norm" in attention.children:
        query, key = _normed(query, attention["q_norm"]), _normed(key, attention["k_norm"])
    return _linear(attend(query, key, value, config.rope.base), attention["wo"])


def _feed_forward(hidden, layer):
    hidden = _normed(hidden, layer["ffn_norm"])
    if "moe_ffn" not in layer.children:
        return _mlp(hidden, layer["feed_forward"])
    moe = layer["moe_ffn"]
    shares, chosen = _linear(hidden, moe["gate"]).softmax(-1).topk(moe.config.experts_per_token)
    if moe.config.norm_topk_prob:
        shares = shares / shares.sum(-1, keepdim=True)
    return sum(
        (shares * (chosen == int(number))).sum(-1, keepdim=True) * _mlp(hidden, expert)
        for number, expert in moe["experts"].children.items()
    )


def _mlp(hidden, mlp):
    both = _linear(hidden, mlp["w1w3"])
    gate, up = (both[:, ::2], both[:, 1::2]) if mlp.config.fuse_silu else both.chunk(2, 1)
    return _linear(functional.silu(gate) * up, mlp["w2"])


def module(version):
    """Its `models` are the native models that are alive, and `unowned` are the modules that nothing would free."""
    native = types.ModuleType("_turbomind")
    native.release, native.models, native.unowned = Version(version), weakref.WeakSet(), set()

    def create(model_dir, engine_config):
        native.models.add(model := Model(native, engine_config))
        return model

    def create_module(config):
        native.unowned.add(made := _Module(config, native.unowned))
        return made

    vars(native).update({f"{name}Config": _Config for name in _CONFIGS.split()})
    native.TurboMind, native.create_module, native.Gemm = types.SimpleNamespace(create=create), create_module, _Gemm
    native.ActivationType = enum.Enum("ActivationType", "kSilu kSiluGptOss")
    native.DataFormat = native.ResolveLinearWeightFormat = lambda *fields: fields
    native.DataType, native.GenerationConfig, native.TensorMap = DataType, GenerationConfig, dict
    native.SessionParam = native.WeightQuery = types.SimpleNamespace
    native.TokenizerInfo, native.from_dlpack = object, torch.from_dlpack
    return native

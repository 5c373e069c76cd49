"""Stands in for `_turbomind` up to 0.13, the native module, which needs a GPU. All above it is LMDeploy's own Python.

It holds the tensors that LMDeploy's converter writes, and computes a Llama from them, so a tensor that was not written
shows in the logprobs. It keeps these habits of the C++ (src/turbomind in LMDeploy's repository), and raises `Crash`
where that would end the process:
- packing fuses w1 and w3, and frees them (LlamaFfnWeight::prepare);
- before 0.9 a call names a device, and from then on an index into the config's devices (LlamaTritonModel);
- 0.8 stores weights by rank and finds them by device (createSharedWeights, createEngine);
- logprobs are those after temperature and filters (sampling_kernels.cu).
"""

import enum
import threading
import types
import weakref

import torch
import yaml
from packaging.version import Version
from torch.nn import functional


class Crash(Exception):
    pass


_TYPES = "INVALID UINT4 UINT8 UINT32 INT8 INT32 INT64 FP4_E2M1 FP8_E4M3 FP16 BF16 FP32 GENERIC_FLOAT"
DataType = enum.Enum("DataType", [f"TYPE_{name}" for name in _TYPES.split()])


class GenerationConfig:
    min_new_tokens = output_logits = output_logprobs = random_seed = 0
    eos_ids, stop_ids = (), None


class _Buffer:
    """A native tensor."""

    type = DataType.TYPE_FP16

    def __init__(self, tensor, owner=None):
        self.tensor, self._owner = tensor, owner and weakref.ref(owner)

    def copy_from(self, source):
        if self._owner().requests:
            raise Crash("weights were written under a running request")
        if self.tensor is None or self.tensor.nbytes != source.nbytes:
            raise Crash("the tensor is freed, or of another size")
        self.tensor.copy_(source.view(self.tensor.shape))

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


class Model:
    def __init__(self, release, config, **unused):
        config = yaml.safe_load(config)
        self.release, self.shape, self.engine_config = release, config["model_config"], config["engine_config"]
        attention = config["attention_config"]
        self.rope_base = attention.get("rope_theta") or attention["rope_param"]["base"]
        self.vocab_size, self.tp = self.shape["vocab_size"], self.engine_config["tp"]
        self.weights, self.ranks, self.engines = {}, {}, set()
        self.devices_of_weights, self.asleep, self.requests = set(), set(), set()
        if release < Version("0.7.2"):
            self.create_nccl_params = self._create_nccl_params

    def _create_nccl_params(self, node_id, device_id_start=0):
        return range(device_id_start, device_id_start + self.tp)

    def destroy_nccl_params(self, params):
        pass

    def is_dummy_node(self):
        return False

    def _stored_at(self, index, rank):
        return rank if Version("0.8") <= self.release < Version("0.9") else index

    def create_weights(self, index, rank=None):
        rank, shape, tp = index if rank is None else rank, self.shape, self.tp
        hidden, heads, dim = shape["hidden_units"], shape["head_num"], shape["size_per_head"]
        sizes = {
            f"tok_embeddings.{rank}.weight": (self.vocab_size, hidden // tp),
            f"output.{rank}.weight": (hidden, self.vocab_size // tp),
            "norm.weight": (hidden,),
        }
        for layer, inner in enumerate(shape["inter_size"]):
            sizes |= {
                f"layers.{layer}.attention_norm.weight": (hidden,),
                f"layers.{layer}.ffn_norm.weight": (hidden,),
                f"layers.{layer}.attention.w_qkv.{rank}.weight": (
                    hidden,
                    (heads + 2 * shape["kv_head_num"]) * dim // tp,
                ),
                f"layers.{layer}.attention.wo.{rank}.weight": (heads * dim // tp, hidden),
                f"layers.{layer}.feed_forward.w1.{rank}.weight": (hidden, inner // tp),
                f"layers.{layer}.feed_forward.w3.{rank}.weight": (hidden, inner // tp),
                f"layers.{layer}.feed_forward.w2.{rank}.weight": (inner // tp, hidden),
            }
        dtype = getattr(torch, shape["weight_type"])
        buffers = {name: _Buffer(torch.full(size, torch.nan, dtype=dtype), self) for name, size in sizes.items()}
        self.weights[self._stored_at(index, rank)] = self.ranks[rank] = buffers
        self.devices_of_weights.add(self.engine_config["devices"][index] if self.release >= Version("0.9") else index)

    def get_weights(self, index, rank=None):
        return dict(self.weights[self._stored_at(index, rank)])

    create_shared_weights, get_params = create_weights, get_weights

    def process_weight(self, index, rank=None):
        if not (buffers := self.weights.get(index)):
            raise Crash(f"there are no weights at {index}")
        for name in [name for name in buffers if ".w1." in name]:
            gate, up = buffers[name], buffers[name.replace(".w1.", ".w3.")]
            if gate.tensor is None:
                raise Crash("the weights are packed already")
            buffers[name.replace(".w1.", ".w1w3.")] = _Buffer(torch.cat([gate.tensor, up.tensor], 1), self)
            gate.tensor = up.tensor = None

    def create_engine(self, index, rank=None, nccl_params=None):
        if not self.weights.get(index) or index in self.engines:
            raise Crash(f"there are no weights at {index}, or there is an engine already")
        if nccl_params and self.tp > 1 and nccl_params[index % self.tp] != index:
            raise Crash("the communicator is another device's")
        self.engines.add(index)

    def sleep(self, index, level):
        if (index, "kv_cache") in self.asleep or index not in self.engines or self.requests:
            raise Crash("there is no idle engine to stop")
        self.asleep |= {(index, "weights"), (index, "kv_cache")}
        if level == 2:
            self.weights[index].clear()

    def wakeup(self, index, tags, rank=None):
        if "weights" in tags and not self.weights[index]:
            self.create_weights(index)
        if "kv_cache" in tags and not any(".w1w3." in name for name in self.weights[index]):
            raise Crash("the engine was built on weights that are not packed")
        self.asleep -= {(index, tag) for tag in tags}

    def create_request(self, index=None):
        if not self.engines or (index is not None and index not in self.engines):
            raise Crash(f"there is no engine at {index}")
        return Request(self)

    create_model_instance = create_request

    def logits(self, token_ids):
        """[tokens, vocab], in float32, from TurboMind's layout: inputs first, and rotary pairs side by side."""
        if self.asleep:
            raise Crash("it is asleep")
        ranks, dim = range(self.tp), self.shape["size_per_head"]
        heads, kv_heads = self.shape["head_num"] // self.tp, self.shape["kv_head_num"] // self.tp

        def weight(name, rank):
            return self.ranks[rank][name.replace("#", str(rank)) + ".weight"].tensor.float()

        def normed(hidden, name, rank):
            return functional.rms_norm(hidden, hidden.shape[-1:], weight(name, rank), self.shape["norm_eps"])

        def attention(hidden, layer, rank):
            fused = normed(hidden, f"{layer}.attention_norm", rank) @ weight(f"{layer}.attention.w_qkv.#", rank)
            query, key, value = fused.unflatten(1, (-1, dim)).transpose(0, 1).split([heads, kv_heads, kv_heads])
            return attend(query, key, value, self.rope_base) @ weight(f"{layer}.attention.wo.#", rank)

        def feed_forward(hidden, layer, rank):
            is_packed = f"{layer}.feed_forward.w1w3.{rank}.weight" in self.ranks[rank]
            parts = [
                weight(f"{layer}.feed_forward.{part}.#", rank) for part in (["w1w3"] if is_packed else ["w1", "w3"])
            ]
            gate, up = (normed(hidden, f"{layer}.ffn_norm", rank) @ torch.cat(parts, 1)).chunk(2, 1)
            return (functional.silu(gate) * up) @ weight(f"{layer}.feed_forward.w2.#", rank)

        hidden = torch.cat([self.ranks[rank][f"tok_embeddings.{rank}.weight"].tensor[token_ids] for rank in ranks], 1)
        hidden = hidden.float()
        for layer in range(self.shape["num_layer"]):
            for block in (attention, feed_forward):
                hidden = hidden + sum(block(hidden, f"layers.{layer}", rank) for rank in ranks)
        heads_of_ranks = [weight("output.#", rank) for rank in ranks]
        if self.release < Version("0.8"):  # the converter does not transpose it
            heads_of_ranks = [head.view(-1, len(head)).T for head in heads_of_ranks]
        return normed(hidden, "norm", 0) @ torch.cat(heads_of_ranks, 1)


def attend(query, key, value, rope_base):
    """From [heads, tokens, dim], with rotary pairs side by side, to [tokens, heads * dim]."""
    _, tokens, dim = query.shape
    angles = torch.arange(tokens)[:, None] * rope_base ** (-torch.arange(0, dim, 2) / dim)

    def rotated(vectors):
        pairs = torch.view_as_complex(vectors.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    mixed = functional.scaled_dot_product_attention(
        rotated(query), rotated(key), value, is_causal=True, enable_gqa=True
    )
    return mixed.transpose(0, 1).flatten(1)


class Request:
    """Generates on a thread of its own, as the native engine does. Of the filters it has only top-k."""

    _RUNNING, _FAILED, _FINISHED, _CANCELLED = 0, 5, 7, 8

    def __init__(self, model):
        self._model = weakref.ref(model)  # the native one has a bare pointer
        self._cancelled = threading.Event()

    def forward(self, inputs, *arguments):
        if (model := self._model()) is None:
            raise Crash("the request outlived its model")
        [config] = [argument for argument in arguments if isinstance(argument, GenerationConfig)]
        prompt, rows = inputs["input_ids"].tolist(), config.max_new_tokens
        outputs = {"output_ids": torch.tensor(prompt + [0] * rows)}
        if config.output_logprobs:
            outputs["logprob_vals"] = torch.zeros(rows, 1024)
            outputs["logprob_indexes"] = torch.zeros(rows, 1024, dtype=torch.long)
            outputs["logprob_nums"] = torch.zeros(rows, dtype=torch.long)
        if config.output_logits:
            outputs["logits"] = torch.zeros(len(prompt) + rows, model.vocab_size)
        self._cancelled.clear()
        self._state = types.SimpleNamespace(status=self._RUNNING, seq_len=len(prompt))
        model.requests.add(self)
        threading.Thread(target=self._run, args=[prompt, config, outputs, arguments[-1]], daemon=True).start()
        results = {name: _Buffer(tensor) for name, tensor in outputs.items()}, self
        metrics = types.SimpleNamespace(enque_time=0, enqueue_time=0, scheduled_time=0, cached_tokens=0)
        return (*results, metrics) if model.release >= Version("0.10") else results

    def consume(self):
        return self._state

    def cancel(self):
        self._cancelled.set()

    def _run(self, token_ids, config, outputs, signal):
        generator, status = torch.Generator().manual_seed(config.random_seed), self._RUNNING
        for row in range(config.max_new_tokens):
            try:
                token_ids.append(self._next(token_ids, row, config, outputs, generator))
            except Exception:
                status = self._FAILED
            if not status and self._cancelled.is_set():
                status = self._CANCELLED
            stops = config.stop_ids[0] if config.stop_ids else ()
            if not status and (token_ids[-1] in stops or row + 1 == config.max_new_tokens):
                status = self._FINISHED
            if status:
                self._model().requests.remove(self)
            self._state = types.SimpleNamespace(status=status, seq_len=len(token_ids))
            signal()
            if status:
                return

    @torch.no_grad()
    def _next(self, token_ids, row, config, outputs, generator):
        logits = self._model().logits(token_ids)
        if config.output_logits == 1:  # of the prompt too
            outputs["logits"][: len(logits)] = logits
        elif config.output_logits:
            outputs["logits"][row] = logits[-1]
        scores = logits[-1] / config.temperature
        if row < config.min_new_tokens:
            scores[list(config.eos_ids)] = -torch.inf
        scores, ids = scores.topk(config.top_k or len(scores))
        logprobs = scores.log_softmax(-1)
        chosen = torch.multinomial(logprobs.exp(), 1, generator=generator).item()
        if config.output_logprobs:
            kept = [*range(min(len(ids), 1023)), *([chosen] if chosen >= 1023 else [])]
            outputs["logprob_vals"][row, : len(kept)] = logprobs[kept]
            outputs["logprob_indexes"][row, : len(kept)] = ids[kept]
            outputs["logprob_nums"][row] = len(kept)
        outputs["output_ids"][len(token_ids)] = ids[chosen]
        return ids[chosen].item()


def module(version):
    """Its `models` are the native models that are alive."""
    native = types.ModuleType("_turbomind")
    native.models = weakref.WeakSet()

    def create(**arguments):
        model = Model(Version(version), **arguments)
        native.models.add(model)
        return model

    native.AbstractTransformerModel = native.TurboMind = types.SimpleNamespace(create=create, create_llama_model=create)
    native.DataType, native.GenerationConfig, native.TensorMap = DataType, GenerationConfig, dict
    native.SessionParam, native.TokenizerInfo, native.from_dlpack = types.SimpleNamespace, object, torch.from_dlpack
    return native

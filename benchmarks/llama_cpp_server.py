"""llama.cpp's server as a contender, on loopback, with the same weights and precision as the others.

It is asked for no logprobs, for which it would sort the vocabulary at each token.
"""

import contextlib
import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from workloads import Workload

MODEL_TYPES = ("llama", "qwen3")
# One cache for all sequences lets them share a prefix, but each query then passes over the keys of all.
SET_UPS = {"one cache": "--kv-unified --flash-attn on", "a cache a slot": "--no-kv-unified --flash-attn off"}
_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_CHECKED_TOKENS = 32


@dataclass(frozen=True)
class Server:
    program: str
    options: str
    gguf: Path
    dtype: str


def write_gguf(model: str, dtype: str, path: Path) -> None:
    """Prompts and answers are ids, so each token's text is just its number."""
    import gguf

    module = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config = module.config
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"▁{number}" for number in range(config.vocab_size)])

    architecture = gguf.MODEL_ARCH[config.model_type.upper()]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in module.named_parameters():
        weight = weight.detach().to(getattr(torch, dtype))
        if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # For this architecture it rotates neighbours, where transformers pairs the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        name = names.get_name(name, try_suffixes=[".weight", ".bias"])
        if weight.ndim == 1:  # it takes norms in float32 only
            writer.add_tensor(name, weight.float().numpy())
        else:
            kind = gguf.GGMLQuantizationType[_TYPES[dtype].upper()]
            writer.add_tensor(name, weight.contiguous().view(torch.uint8).numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def check_greedy(server: Server, model: str, prompt: list[int]) -> str:
    """Each token must be the likeliest by transformers in float32, or in 16 bits, as likely up to rounding."""
    with _started(server, 1, len(prompt) + _CHECKED_TOKENS) as port:
        [answer] = _complete(port, prompt, _CHECKED_TOKENS, temperature=0, ignore_eos=False)
    module = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        logits = module(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
    gaps = logits.amax(1) - logits[range(len(answer)), answer]
    if gaps.max() > (1e-3 if server.dtype == "float32" else 0.25):
        raise SystemExit(f"{server.program} chose a token whose logit is {gaps.max():.2f} below the largest")
    return f"{(gaps == 0).sum()} of its {len(answer)} greedy tokens are transformers' own"


@contextlib.contextmanager
def contender(server: Server, largest: Workload) -> Iterator[Callable[[Workload], int]]:
    slots = len(largest.prompts) * largest.samples
    context = max(len(prompt) + length for prompt, length in zip(largest.prompts, largest.lengths, strict=True))

    def run(workload: Workload) -> int:
        # A request's further samples take the first free slots, so the requests themselves get the last ones.
        places = range(slots - len(workload.prompts), slots)
        # A slot reuses only what it holds itself, so what requests share is computed once and copied.
        groups = defaultdict(list)
        for place, prompt in zip(places, workload.prompts, strict=True):
            groups[tuple(prompt)].append(place)
        _share(port, workload.common_prefix, places)
        for prompt, group in groups.items():
            _share(port, [*prompt], group)

        def tokens_for(slot: int, prompt: list[int], length: int) -> int:
            return sum(map(len, _complete(port, prompt, length, n_cmpl=workload.samples, id_slot=slot, seed=slot)))

        with ThreadPoolExecutor(len(places)) as pool:
            return sum(pool.map(tokens_for, places, workload.prompts, workload.lengths))

    with _started(server, slots, context) as port:
        yield run


def _share(port: int, prefix: list[int], slots: Sequence[int]) -> None:
    if prefix and len(slots) > 1:
        _complete(port, prefix, 1, id_slot=slots[0])
        _post(port, f"/slots/{slots[0]}?action=save", {"filename": "prefix"})
        for slot in slots[1:]:
            _post(port, f"/slots/{slot}?action=restore", {"filename": "prefix"})


@contextlib.contextmanager
def _started(server: Server, slots: int, context: int) -> Iterator[int]:
    """Its port."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = f"""
        --host 127.0.0.1 --port {port} --offline --no-webui --threads-http {slots + 2} --timeout 86400 --cache-ram 0
        --threads {torch.get_num_threads()} --device none --parallel {slots} --ctx-size {slots * (context + 8)}
        --cache-type-k {_TYPES[server.dtype]} --cache-type-v {_TYPES[server.dtype]} {server.options}
    """
    command = [server.program, "--model", server.gguf, "--slot-save-path", server.gguf.parent, *options.split()]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not _is_ready(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{server.program} ended with status {process.returncode}:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def _is_ready(port: int) -> bool:
    with contextlib.suppress(ConnectionError):
        return _request(port, "GET", "/health").get("status") == "ok"
    return False


def _complete(port: int, prompt: list[int], length: int, **settings: object) -> list[list[int]]:
    """The ids of each answer."""
    defaults = {"samplers": ["temperature"], "temperature": 1, "ignore_eos": True, "return_tokens": True}
    body = defaults | {"prompt": prompt, "n_predict": length, "response_fields": ["tokens"]} | settings
    reply = _post(port, "/completion", body)
    return [answer["tokens"] for answer in (reply if isinstance(reply, list) else [reply])]


def _post(port: int, route: str, body: dict[str, object]) -> Any:
    reply = _request(port, "POST", route, json.dumps(body))
    if "error" in reply:
        raise SystemExit(f"llama.cpp refused {route}: {reply['error']}")
    return reply


def _request(port: int, method: str, route: str, body: str | None = None) -> Any:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, route, body, {"Content-Type": "application/json"})
        return json.load(connection.getresponse())

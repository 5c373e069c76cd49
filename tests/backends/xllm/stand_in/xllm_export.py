"""xLLM's native module, computed by transformers on the CPU, with the habits of its C++ that could mislead a caller."""

import base64
import collections
import enum
import io
import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import jinja2
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from tests.support import vision

StatusCode = enum.Enum("StatusCode", "OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED RESOURCE_EXHAUSTED")
Options = RequestOutput = SimpleNamespace
masters = []  # for the tests that run it in their own process

_MARKER = "<|image_pad|>"


@dataclass(slots=True)
class RequestParams:
    max_tokens: int = 5120
    n: int = 1
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = -1
    logprobs: bool = False
    top_logprobs: int = 0
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    stop_token_ids: list | None = None
    add_special_tokens: bool = False


class _RefusalError(Exception):
    pass


def get_model_backend(model_type):
    return {"llama": "llm", "qwen3": "llm", "qwen3_moe": "llm", "qwen2_vl": "vlm", "qwen2_5_vl": "vlm"}.get(
        model_type, ""
    )


def configure_cpp_chat_template(enabled, model_type):
    """It changes nothing for a prompt that is given as text."""


def _status(code, message=""):
    return SimpleNamespace(code=code, message=message, ok=code is StatusCode.OK)


class _Master:
    auto_class = transformers.AutoModelForCausalLM

    def __init__(self, options):
        self.options = options
        folder = Path(options.model_path)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if options.draft_model_path:
            draft = Tokenizer.from_file(f"{options.draft_model_path}/tokenizer.json")
            assert draft.get_vocab_size() == self._tokenizer.get_vocab_size()
        # It reads the names of transformers 4, and has defaults of its own.
        saved = json.loads((folder / "config.json").read_text())
        saved = {
            name: value for name, value in saved.items() if name not in ("rope_parameters", "text_config", "dtype")
        }
        self._saved = {"rope_theta": 1e6, "torch_dtype": "float16"} | saved
        self._leave_out_what_it_ignores()
        self.model = self._read(folder)
        self._queue = collections.deque()
        self._prefixes = {}  # the weights that computed each, which a reload leaves here
        self._generator = torch.Generator().manual_seed(0)  # or a test of the distribution would fail now and then
        masters.append(self)

    def generate(self):
        while self._queue:
            prompt, urls, params, callback = self._queue.popleft()
            self._has_company = params.n > 1 or bool(self._queue)
            try:
                output = self._answer(prompt, urls, params)
            except _RefusalError as refusal:
                output = RequestOutput(status=_status(*refusal.args), outputs=[], usage=None)
            callback(0, output)

    def _leave_out_what_it_ignores(self):
        saved = self._saved
        saved.update(use_sliding_window=False, sliding_window=None, layer_types=None, hidden_act="silu")
        if "mrope_section" not in (saved.get("rope_scaling") or {}):
            saved.pop("rope_scaling", None)
        if saved["model_type"] in ("llama", "qwen3", "qwen3_moe"):
            assert saved["head_dim"] == 128, "its rotary embedding has that width"
            saved.update(attention_bias=False, mlp_bias=False)
        if saved["model_type"] == "llama":
            saved["tie_word_embeddings"] = False

    def _read(self, folder):
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(self._saved)))
        model, found = self.auto_class.from_pretrained(
            folder, config=config, dtype=self._saved["torch_dtype"], output_loading_info=True
        )
        assert not found["missing_keys"]
        return model.eval()

    def _encode(self, prompt, urls, params):
        ids = self._tokenizer.encode(prompt, add_special_tokens=params.add_special_tokens).ids
        if self._stops(ids[-1], params):
            raise _RefusalError(StatusCode.INVALID_ARGUMENT, "Invalid Prompt")
        return ids, {}

    def _stops(self, token_id, params):
        return not params.ignore_eos and token_id in (self._saved["eos_token_id"], *(params.stop_token_ids or ()))

    @torch.no_grad()
    def _answer(self, prompt, urls, params):
        if not (0 <= params.temperature <= 2 and 0 <= params.frequency_penalty <= 2):
            raise _RefusalError(StatusCode.INVALID_ARGUMENT, "a setting is out of range")
        ids, images = self._encode(prompt, urls, params)
        if not self.options.enable_chunked_prefill and len(ids) >= self.options.max_tokens_per_batch:
            raise _RefusalError(StatusCode.INVALID_ARGUMENT, "Prompt is too long")
        if 0 < self.options.max_cache_size < len(ids):
            raise _RefusalError(StatusCode.RESOURCE_EXHAUSTED, "No enough memory to schedule single sequence")
        read, cached = self._reader(ids, images)
        first = read([])
        answers = [self._sample(read, first, ids, params) for _ in range(params.n)]
        usage = SimpleNamespace(num_prompt_tokens=len(ids), num_cached_tokens=cached)
        return RequestOutput(status=_status(StatusCode.OK), outputs=answers, usage=usage)

    def _reader(self, ids, images):
        """A function from an answer so far to the next logits, and the count of tokens found in the prefix cache."""
        size = self.options.block_size
        prefix = tuple(ids[: (len(ids) - 1) // size * size] if self.options.enable_prefix_cache else ())
        cached = len(prefix) if prefix in self._prefixes else 0
        model = self._prefixes.setdefault(prefix, self.model) if prefix else self.model

        def read(answer):
            return model(torch.tensor([[*ids, *answer]]), use_cache=False, logits_to_keep=1).logits[0, -1]

        return read, cached

    def _sample(self, read, first, ids, params):
        answer, entries, limit = [], [], self._saved["max_position_embeddings"] - self.options.num_speculative_tokens
        while len(answer) < min(params.max_tokens, limit - len(ids)):
            seen = [*ids, 0] if self._has_company else ids  # it pads a batch's lists of seen ids with id 0
            logprobs = _shaped((read(answer) if answer else first).float().clone(), seen, answer, params)
            samples = params.temperature != 0 or params.top_p != 1 or params.top_k > 0
            if samples and not logprobs.isnan().any():
                [possible] = logprobs.isfinite().nonzero(as_tuple=True)
                answer.append(possible[logprobs[possible].exp().multinomial(1, generator=self._generator)].item())
            else:
                answer.append(logprobs.argmax().item())
            best = zip(*(part.tolist() for part in logprobs.topk(params.top_logprobs)), strict=True)
            top = [SimpleNamespace(logprob=value, token_id=token_id) for value, token_id in best]
            entries.append(SimpleNamespace(token_id=answer[-1], logprob=logprobs[answer[-1]].item(), top_logprobs=top))
            if self._stops(answer[-1], params):
                break

        def text(token_ids):
            return self._tokenizer.decode(token_ids, params.skip_special_tokens)

        # What adds no whole character to the text is left out.
        while answer and (not text(answer[-1:]) or text(answer).endswith("\ufffd")):
            answer.pop()
        entries = [entry for entry in entries[: len(answer)] if text([entry.token_id])] if params.logprobs else None
        return SimpleNamespace(token_ids=answer, logprobs=entries, finish_reason="stop")


def _shaped(logits, prompt, answer, params):
    for token_id, count in collections.Counter(answer).items():
        logits[token_id] -= count * params.frequency_penalty + params.presence_penalty
    seen = torch.tensor([*{*prompt, *answer}])
    penalty = params.repetition_penalty
    logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    logits /= params.temperature or 1
    if params.top_k > 0:
        logits[logits < logits.topk(params.top_k).values[-1]] = -torch.inf
    if params.top_p != 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        logits[order[probabilities.cumsum(-1) - probabilities > params.top_p]] = -torch.inf
    return logits.log_softmax(-1)


class LLMMaster(_Master):
    _is_sleeping = False

    def handle_batch_request(self, prompts, params, callback):
        [prompt], [own] = prompts, params
        self._queue.append((prompt, [], own, callback))

    def is_sleeping(self):
        return self._is_sleeping

    def sleep(self):
        assert not self._queue
        if self.options.enable_sleep_mode:
            self.model, self._is_sleeping = None, True
        return self._is_sleeping

    def wake_up(self):
        if was_sleeping := self._is_sleeping:
            self._prefixes, self._is_sleeping = {}, False
        return was_sleeping

    def update_weights(self, weights_path=""):
        if self._is_sleeping or not self.options.enable_sleep_mode:
            return False
        self.model = self._read(weights_path or self.options.model_path)
        return True


class VLMMaster(_Master):
    auto_class = transformers.AutoModelForImageTextToText

    def __init__(self, options):
        super().__init__(options)
        folder = Path(options.model_path)
        self._template = jinja2.Template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])
        self.images = type(vision.tiny_vlm("qwen2_vl")[1].image_processor).from_pretrained(folder)

    def handle_batch_request_with_image_urls(self, prompts, image_urls, params, callback):
        [prompt], [urls], [own] = prompts, image_urls, params
        self._queue.append((prompt, urls, own, callback))

    def _encode(self, prompt, urls, params):
        content = [*({"type": "image_url"} for _ in urls), {"type": "text", "text": prompt}]
        text, inputs = self._template.render(messages=[{"role": "user", "content": content}]), {}
        if urls:
            files = (io.BytesIO(base64.b64decode(url.partition(";base64,")[2])) for url in urls)
            # Its resampling is not quite transformers'. A coarser one stands for it.
            inputs = self.images([*map(Image.open, files)], resample=Image.Resampling.BILINEAR, return_tensors="pt")
            first, *rest = text.split(_MARKER)
            counts = (inputs["image_grid_thw"].prod(-1) // self.images.merge_size**2).tolist()
            text = first + "".join(_MARKER * count + piece for count, piece in zip(counts, rest, strict=True))
        return self._tokenizer.encode(text).ids, inputs

    def _reader(self, ids, images):
        def read(answer):
            input_ids = torch.tensor([[*ids, *answer]])
            kinds = (input_ids == self._saved["image_token_id"]).int()
            if kinds[0, len(ids) :].any():  # transformers cannot go on after a placeholder that has no image
                return torch.zeros(self._saved["vocab_size"])
            self.model.model.rope_deltas = None
            return self.model(input_ids, **images, mm_token_type_ids=kinds, use_cache=False).logits[0, -1]

        return read, 0

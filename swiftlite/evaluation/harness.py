"""lm-evaluation-harness's `swiftlite` model. As a program, the harness's command line with this model registered."""

import itertools
import math
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jinja2
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
from lm_eval.models.utils import has_bos_prefix, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm.auto import tqdm

from infer_engines import checks
from infer_engines.errors import EngineError, InvalidRequestError, SwiftliteError, UnsupportedError, name_choices
from infer_engines.logs import Notices
from infer_engines.protocol import Capability, InferEngine, is_engine
from infer_engines.registry import load_engine
from infer_engines.requests import AdapterRequest, InferRequest, RequestConfig
from infer_engines.sampling.seeds import hashed_seed
from swiftlite.templates.model_settings import ModelSettings, config_and_places
from swiftlite.templates.saved_arguments import SavedArguments, take_keywords

_SURELY_GREEDY = math.log(0.5)  # no rival can have more than the other half

# A call to `score` has one start, so a later target also pays for the logits of some of its context.
_MAX_TARGETS_A_CALL = 256
_MAX_START_SPREAD = 32
_MIN_TOKENS_A_CALL = 4096  # below this, a wider spread costs less than an idle engine

# Generation kwargs that go to a field of `RequestConfig`, and those that `_decoding` reads itself.
_CONFIG_FIELDS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed", "num_beams", "length_penalty")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens")},
    "max_gen_toks": "max_tokens",
    "min_new_tokens": "min_tokens",
}
_OTHER_KWARGS = ("do_sample", "until", "stop")


@dataclass(frozen=True, order=True)
class _Target:
    """The ids from `start` on are scored."""

    start: int
    token_ids: tuple[int, ...]


@register_model("swiftlite")
class SwiftliteLM(TemplateLM):  # type: ignore[misc]
    """Tokenises, truncates and cuts answers as the harness's `hf` model does, on any backend."""

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | torch.nn.Module | InferEngine,
        *,
        adapter_request: AdapterRequest | str | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        think_end_token: str | None = None,
        seed: int | None = None,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        **engine_options: Any,
    ) -> None:
        super().__init__()
        self._notices = Notices()
        if str(batch_size) not in ("1", "auto") or max_batch_size is not None:
            self._notices.log("The engine makes its own batches: in place of a batch size, set max_num_seqs.")
        if max_length is not None:
            max_length = checks.integer("max_length", max_length, low=1)
        if isinstance(adapter_request, str):
            adapter_request = AdapterRequest(adapter_request, adapter_request)
        self._adapter = adapter_request
        self._add_bos = None if add_bos_token is None else checks.flag("add_bos_token", add_bos_token)
        self._prefix_token_id = prefix_token_id
        self._chat_template_args = chat_template_args or {}
        self._think_end = None if think_end_token is None else checks.label("think_end_token", think_end_token)
        self._seed = seed
        self._may_cut = max_length is not None

        self._owns_engine = not is_engine(pretrained)
        self.engine = _engine_for(pretrained, adapter_request, engine_options)
        self.tokenizer = self.engine.tokenizer
        try:
            self.max_length, self._scoring_window = _length_limits(self.engine, max_length)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """An engine that was passed in stays open."""
        if self._owns_engine:
            self.engine.close()

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        candidates = (self._prefix_token_id, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        return next(token_id for token_id in candidates if token_id is not None)

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        return {"weight_version": self.engine.weight_version, "adapter": self._adapter and self._adapter.name}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            has_bos = has_bos_prefix(string, self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_bos and self._add_bos is not False
        token_ids: list[int] = self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)
        bos = self.tokenizer.bos_token_id
        if add_special_tokens and self._add_bos and bos is not None and token_ids[:1] != [bos]:
            return [bos, *token_ids]
        return token_ids

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if not (self.tokenizer.chat_template or self._chat_template_args.get("chat_template")):
            raise InvalidRequestError(f"{self.tokenizer.name_or_path} has no chat template: evaluate it without one")
        render = partial(
            self.tokenizer.apply_chat_template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._chat_template_args,
        )
        try:
            return str(render(chat_history))
        except jinja2.TemplateError as error:
            if len(chat_history) < 2 or chat_history[0]["role"] != "system":
                raise InvalidRequestError(f"the chat template refused the messages: {error}") from error
        # The template takes no system message, which is where the harness puts a task's instructions.
        system, first, *rest = chat_history
        joined = first | {"content": f"{system['content'].rstrip()}\n\n{first['content']}"}
        return self.apply_chat_template([joined, *rest], add_generation_prompt)

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        positions = defaultdict(list)
        for position, (texts, context, continuation) in enumerate(requests):
            if not context or not 0 < len(continuation) <= self._scoring_window:
                raise InvalidRequestError(
                    f"cannot score {texts[1][:40]!r}: it has {len(continuation)} tokens after {len(context)} of "
                    f"context, and needs 1 to {self._scoring_window} after at least 1"
                )
            positions[self._target(context, continuation)].append(position)

        answers = {}
        for scored in self._score(positions, disable_tqdm):
            greedy = self._greedy_targets(scored)
            for target, logprobs in scored.items():
                for position in positions[target]:
                    answers[position] = (math.fsum(logprobs), target in greedy)
                    self.cache_hook.add_partial("loglikelihood", requests[position][0], answers[position])
        return [answers[position] for position in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        documents = [self._rolling_targets(request.args[0]) for request in requests]
        sums: dict[_Target, float] = {}
        for scored in self._score({target for targets in documents for target in targets}, disable_tqdm):
            sums |= {target: math.fsum(logprobs) for target, logprobs in scored.items()}
        totals = [math.fsum(sums[target] for target in targets) for targets in documents]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        configs = self._configs(requests)
        prompts = [
            InferRequest(token_ids=self._prompt_ids(request.args[0], config.max_tokens or 0))
            for request, config in zip(requests, configs, strict=True)
        ]
        answers = []
        responses = self.engine.infer_iter(
            prompts, configs, adapter_request=self._adapter, use_tqdm=False if disable_tqdm else None
        )
        with closing(responses):
            for request, config, response in zip(requests, configs, responses, strict=True):
                [choice] = response.choices
                _check_finished(choice.finish_reason)
                text = self.tokenizer.decode(choice.token_ids, skip_special_tokens=True)
                answers.append(postprocess_generated_text(text, config.stop, self._think_end))
                self.cache_hook.add_partial("generate_until", request.args, answers[-1])
        return answers

    def _configs(self, requests: Sequence[Instance]) -> list[RequestConfig]:
        """A sample depends on its prompt and on which repeat of it this is, not on what else is evaluated."""
        run_seed = torch.initial_seed() if self._seed is None else self._seed  # the harness's --seed sets torch's
        repeats: Counter[str] = Counter()
        configs = []
        for prompt, gen_kwargs in (request.args for request in requests):
            config = _decoding(gen_kwargs)
            repeats[prompt] += 1
            key = f"{run_seed if config.seed is None else config.seed},{repeats[prompt]},{prompt}"
            configs.append(replace(config, seed=hashed_seed(key) if config.temperature else None))
        return configs

    def _prompt_ids(self, prompt: str, max_tokens: int) -> list[int]:
        room = self.max_length - max_tokens
        if room < 1:
            raise InvalidRequestError(f"max_gen_toks={max_tokens} leaves no room for a prompt in {self.max_length}")
        return self._fitted(self.tok_encode(prompt), room)

    def _target(self, context: list[int], continuation: list[int]) -> _Target:
        token_ids = self._fitted([*context, *continuation], self._scoring_window + 1)
        return _Target(len(token_ids) - len(continuation), tuple(token_ids))

    def _fitted(self, token_ids: list[int], room: int) -> list[int]:
        if len(token_ids) > room:
            if not self._may_cut:
                raise InvalidRequestError(
                    f"a prompt has {len(token_ids)} tokens, and the context of {self.max_length} has room for {room}: "
                    "use fewer examples (num_fewshot), a lower max_gen_toks or a longer context. To cut off the "
                    f"start of such prompts, as hf does, give the swiftlite model max_length={self.max_length}"
                )
            self._notices.log(f"Some prompts are cut to their last {room} tokens.")
        return token_ids[-room:]

    def _rolling_targets(self, text: str) -> list[_Target]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self._scoring_window, 1)
        targets = [self._target(*make_disjoint_window(window)) for window in windows]
        if len(targets) > 1 and self._scoring_window < self.max_length:
            self._notices.log(
                f"Long texts are scored in windows of {self._scoring_window} tokens, not {self.max_length}."
            )
        return targets

    def _score(self, targets: Iterable[_Target], disable_tqdm: bool) -> Iterator[dict[_Target, list[float]]]:
        """The logprobs of each target, a call at a time, so that its prefixes are still cached for what follows."""
        ordered = sorted(targets)
        with tqdm(total=len(ordered), desc="Scoring", disable=disable_tqdm or None) as bar:
            for call in _calls(ordered):
                start = call[0].start
                rows = self.engine.score(
                    [target.token_ids for target in call], start=start, adapter_request=self._adapter
                )
                yield {target: row[target.start - start :] for target, row in zip(call, rows, strict=True)}
                bar.update(len(call))

    def _greedy_targets(self, scored: Mapping[_Target, list[float]]) -> set[_Target]:
        """Most targets fail at their least likely token, so that is tried alone before the other doubtful ones."""
        doubts = {}
        for target, logprobs in scored.items():
            ranked = sorted(zip(logprobs, itertools.count(target.start)))
            doubts[target] = [position for logprob, position in ranked if logprob <= _SURELY_GREEDY]
        survivors = self._greedy_at({target: positions[:1] for target, positions in doubts.items()})
        return set(self._greedy_at({target: doubts[target][1:] for target in survivors}))

    def _greedy_at(self, positions: Mapping[_Target, list[int]]) -> list[_Target]:
        """The targets that greedy decoding reproduces from the first to the last of their positions."""
        spans = {target: slice(min(found), max(found) + 1) for target, found in positions.items() if found}
        lengths: dict[tuple[int, ...], int] = {}  # a question's choices share one generation
        for target, span in spans.items():
            prefix = target.token_ids[: span.start]
            lengths[prefix] = max(lengths.get(prefix, 0), span.stop - span.start)
        # The flag is about the raw logits, so nothing in the checkpoint's generation config may count.
        argmax = partial(RequestConfig.for_rollout, temperature=0, logprobs=False, ignore_eos=True)
        responses = self.engine.infer(
            [InferRequest(token_ids=prefix) for prefix in lengths],
            [argmax(max_tokens=length) for length in lengths.values()],
            adapter_request=self._adapter,
            use_tqdm=False,
        )
        decoded = {}
        for prefix, response in zip(lengths, responses, strict=True):
            _check_finished(response.choices[0].finish_reason)
            decoded[prefix] = (*prefix, *response.choices[0].token_ids)
        return [
            target
            for target in positions
            if (at := spans.get(target)) is None or decoded[target.token_ids[: at.start]][at] == target.token_ids[at]
        ]


def _engine_for(pretrained: Any, adapter: AdapterRequest | None, options: dict[str, Any]) -> InferEngine:
    if is_engine(pretrained):
        if options:
            raise InvalidRequestError(f"a running engine cannot take the loading options {', '.join(sorted(options))}")
        return pretrained
    if options.get("device") == "cuda:0" and not torch.cuda.is_available():
        options = options | {"device": "auto"}  # the harness's command line says cuda:0 when the user says nothing
    load_args, ignore_plugins = take_keywords(options)
    if load_args and isinstance(pretrained, str | os.PathLike):
        saved = SavedArguments.checked(adapter and adapter.path, pretrained, ignore_plugins=ignore_plugins)
        options = options | (_as_trained(pretrained, saved, options) if saved else {})
    return load_engine(pretrained, **options)


def _as_trained(pretrained: Any, saved: SavedArguments, options: dict[str, Any]) -> dict[str, Any]:
    """The options with which ms-swift would load its checkpoint. The prompts are the harness's own."""
    config, _ = config_and_places(pretrained, options.get("trust_remote_code", False))
    settings = ModelSettings.of(config.to_dict(), saved, {"backend": "native"} | options, None)
    if settings.quantization:
        raise saved.refusal("quantises the base model: run the tasks with swift eval --eval_dataset, which does so")
    return {"dtype": settings.dtype} if settings.dtype else {}


def _length_limits(engine: InferEngine, max_length: int | None) -> tuple[int, int]:
    """The harness's `max_length`, and the longest window in which this engine can score."""
    if Capability.SCORE not in engine.capabilities:
        raise UnsupportedError("the harness needs an engine that can score, which rules out encoder-decoder models")
    if (context := getattr(engine, "max_model_len", max_length)) is None:
        raise InvalidRequestError(f"{type(engine).__name__} does not forward max_model_len: add it, or set max_length")
    if (max_length := max_length or context) > context:
        raise InvalidRequestError(f"max_length={max_length} is past the engine's context of {context} tokens")
    # Asked for no logprobs, `score` only checks a length. The harness does not count the last target token, which is
    # never fed to the model. An engine does.
    with suppress(InvalidRequestError, UnsupportedError):
        engine.score([[0] * (max_length + 1)], start=max_length + 1)
        return max_length, max_length
    with suppress(UnsupportedError):  # vLLM scores one token fewer than its context holds
        engine.score([[0] * max_length], start=max_length)
        return max_length, max_length - 1
    return max_length, max_length - 2


def _calls(ordered: Iterable[_Target]) -> Iterator[list[_Target]]:
    call: list[_Target] = []
    tokens = 0
    for target in ordered:
        is_far = tokens >= _MIN_TOKENS_A_CALL and target.start - call[0].start > _MAX_START_SPREAD
        if is_far or len(call) == _MAX_TARGETS_A_CALL:
            yield call
            call, tokens = [], 0
        call.append(target)
        tokens += len(target.token_ids)
    if call:
        yield call


def _decoding(gen_kwargs: dict[str, Any]) -> RequestConfig:
    kwargs = normalize_gen_kwargs(gen_kwargs, DEFAULT_MAX_GEN_TOKS)
    known = [*_CONFIG_FIELDS, *_OTHER_KWARGS]
    for name in kwargs.keys() - known:
        raise UnsupportedError(f"the swiftlite model has no generation kwarg {name!r}: {name_choices(name, known)}")
    if kwargs["do_sample"] and not kwargs.get("temperature"):
        raise InvalidRequestError("do_sample=True needs a temperature above 0")
    kwargs.setdefault("temperature", 0.0)  # greedy, whatever the checkpoint says
    fields = {ours: kwargs[theirs] for theirs, ours in _CONFIG_FIELDS.items() if theirs in kwargs}
    more = kwargs.get("stop") or []
    stops = [stop for stop in [*kwargs["until"], *([more] if isinstance(more, str) else more)] if stop]
    # Special tokens stay in the engine's text, since a stop string may spell one.
    return RequestConfig(**fields, stop=stops, skip_special_tokens=False)


def _check_finished(reason: str) -> None:
    if reason == "abort":
        raise EngineError("the evaluation was aborted")


def main() -> None:
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except SwiftliteError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

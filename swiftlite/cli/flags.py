"""The flags that commands share, in ms-swift's spelling."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infer_engines import checks
from infer_engines.backends.base import OPTIONAL_FEATURES
from infer_engines.errors import InvalidRequestError, UnsupportedError, name_choices
from infer_engines.registry import backend_names, features_in
from infer_engines.requests import RequestConfig
from swiftlite.cli.parsing import flag
from swiftlite.data.modelscope_hub import download_model
from swiftlite.data.text import expanded, read_text
from swiftlite.templates.saved_arguments import DTYPES

_NATIVE_NAMES = ("pt", "transformers")  # ms-swift's default backend, which the native one stands in for
_CONTEXT_OPTIONS = ("max_model_len", "session_len", "context_length")


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model: tuple[str, ...] = flag("A hub id, a checkpoint folder, or for the remote backend a server's URL.", ())
    adapters: tuple[str, ...] = flag("A LoRA checkpoint. It finds its own base model.", ())
    merge_lora: bool = flag("Merge the adapter into the weights, in memory, whatever that rounds away.", False)
    load_args: bool = flag("Read an ms-swift checkpoint's args.json (default: true).", True)
    ignore_plugins: bool = flag("Vouch that the plugins in args.json change no model, prompt or row.", False)
    infer_backend: str = flag(
        "native (default; also pt, transformers), vllm, lmdeploy, sglang, xllm or remote.", "native"
    )
    torch_dtype: str = flag("float32, bfloat16 or float16.", "auto")
    device_map: str = flag("cpu, cuda:N or npu:N.", "auto", also=["device"])
    max_model_len: int | None = flag("The context: prompt and answer together.")
    max_pixels: int | None = flag("Scale larger images down to this many pixels. 0 is no limit.")
    max_batch_size: int | None = flag("The most sequences that run at once.")
    deterministic: bool | None = flag("Answers and logprobs are the same in any batch, bit for bit.")
    draft_model: str | None = flag("Speculative decoding: a smaller model, or self for the model in 8 bits.")
    num_speculative_tokens: int | None = flag("The most tokens that the draft model proposes at a time.")
    replicas: int | None = flag("Run N engines on Ray: the cluster at $RAY_ADDRESS, or a local one.")
    ray_options: dict[str, Any] | None = flag('What each replica takes, such as {"num_gpus": 0.5}.')
    trust_remote_code: bool = flag("Run the model's own code.", False)
    use_hf: bool = flag("false takes ids from ModelScope, and not from the Hugging Face hub.", True)
    backend_options: Mapping[str, Any] = field(default_factory=dict)

    system: str | None = flag("The system prompt for chats that have none, or a .txt file of it.")
    template: str | None = flag("One of ms-swift's templates. Default: the model's own chat template.")
    template_backend: str | None = flag("jinja uses the model's own chat template, whatever args.json names.")
    use_chat_template: bool | None = flag("false sends the query as raw text.")
    enable_thinking: bool | None = flag("For models that can think before they answer.")
    response_prefix: str | None = flag("Text that each answer starts with.")
    agent_template: str | None = flag("How one of ms-swift's templates writes tools.")

    @property
    def backend(self) -> str:
        return "native" if self.infer_backend in _NATIVE_NAMES else self.infer_backend

    def engine_options(self) -> dict[str, Any]:
        """The keywords of `load_engine`, but for the model's."""
        if self.backend not in (known := backend_names()):
            raise UnsupportedError(f"there is no --infer_backend {self.backend}: {name_choices(self.backend, known)}")
        options = self._own_options()
        given = [*(options.pop(name, None) for name in _CONTEXT_OPTIONS), self.max_model_len]
        lengths = {checks.integer("--max_model_len", length, low=1) for length in given if length is not None}
        if len(lengths) > 1:
            raise InvalidRequestError(f"the flags give the context two lengths: {' and '.join(map(str, lengths))}")
        if lengths:
            options["max_model_len"] = lengths.pop()
        shared: dict[str, Any] = {"device": self.device_map, "ray_options": self.ray_options}
        if self.max_batch_size not in (None, -1):
            shared["max_num_seqs"] = checks.integer("--max_batch_size", self.max_batch_size, low=1)
        if self.replicas is not None:
            shared["replicas"] = checks.integer("--replicas", self.replicas, low=1)
        shared["dtype"] = checks.one_of("--torch_dtype", self.torch_dtype, ("auto", *DTYPES))
        shared = {name: value for name, value in shared.items() if value != "auto"}
        for name, value in (shared | {name: getattr(self, name) for name in OPTIONAL_FEATURES}).items():
            if value is not None and options.setdefault(name, value) != value:
                raise InvalidRequestError(f"the flags give {name} two values: {value} and {options[name]}")
        draft = options.get("draft_model")
        if not self.use_hf and isinstance(draft, str) and draft != "self" and not expanded(draft).is_dir():
            options["draft_model"] = str(download_model(draft))
        if "deterministic" not in features_in(options):
            options.pop("deterministic", None)  # a job's stamp has no setting that is at its default
        return {
            "backend": self.backend,
            "device": self.device_map,
            "trust_remote_code": self.trust_remote_code,
        } | options

    def prompting(self) -> dict[str, Any]:
        """The fields of `Prompting` that were given."""
        system = self.system and text_of_flag("system", self.system)
        as_given = ("template", "template_backend", "use_chat_template", "enable_thinking", "agent_template")
        prefix = self.response_prefix and self.response_prefix.replace("\\n", "\n")
        given = {"system": system, "response_prefix": prefix, **{name: getattr(self, name) for name in as_given}}
        return {name: value for name, value in given.items() if value is not None}

    def _own_options(self) -> dict[str, Any]:
        options = {}
        for name, value in self.backend_options.items():
            if not name.startswith(prefix := f"{self.backend}_"):
                raise InvalidRequestError(f"--{name} is not for the {self.backend} backend: set --infer_backend")
            options[name.removeprefix(prefix)] = value
        if not isinstance(more := options.pop("engine_kwargs", {}), dict):
            raise checks.refusal(f"--{self.backend}_engine_kwargs", "a JSON object", more)
        if taken := {"model", "tokenizer", "backend"}.intersection(options | more):
            raise InvalidRequestError(f"{min(taken)} is not an option of the {self.backend} backend")
        return options | more


def text_of_flag(name: str, value: str) -> str:
    """That of a .txt file, or else the value, in which a shell has left each newline as two characters."""
    if not value.endswith(".txt"):
        return value.replace("\\n", "\n")
    if not os.path.isfile(value):  # noqa: PTH113, as pathlib raises for a name that is too long
        raise InvalidRequestError(f"--{name} ends in .txt, and there is no file {value}")
    return read_text(Path(value))


@dataclass(frozen=True, kw_only=True)
class DecodingFlags:
    max_new_tokens: int | None = flag("The longest answer. Sampling defaults are the checkpoint's.")
    temperature: float | None = flag("0 is greedy.")
    top_k: int | None = flag("Sample among the likeliest N tokens.")
    top_p: float | None = flag("Sample among the likeliest tokens that make up this share.")
    min_p: float | None = flag("Leave out tokens under this share of the likeliest one's probability.")
    repetition_penalty: float | None = flag("1 is off.")
    stop_words: tuple[str, ...] | None = flag("Texts that end an answer.")
    split_reasoning: bool = flag("Give a model's thought as reasoning_content, apart from its answer.", False)
    max_reasoning_tokens: int | None = flag("Close a thought that reaches N tokens, so that the answer starts.")

    def config(self) -> RequestConfig:
        given = {_CONFIG_NAMES.get(name, name): self._setting(name) for name in _SAMPLING if hasattr(self, name)}
        try:
            return RequestConfig(**given)
        except InvalidRequestError as error:
            raise InvalidRequestError(str(error).replace("max_tokens", "max_new_tokens")) from None

    def _setting(self, name: str) -> Any:
        """A file's text and not its name, so that a job does not resume under another constraint."""
        value = getattr(self, name)
        if not (isinstance(value, str) and value.endswith(_FILE_ENDINGS.get(name, ()))):
            return value
        if not os.path.isfile(value):  # noqa: PTH113, as pathlib raises for a name that is too long
            raise InvalidRequestError(f"--{name} ends like a file's name, and there is no file {value}")
        return read_text(Path(value))


@dataclass(frozen=True, kw_only=True)
class SamplingFlags(DecodingFlags):
    """With those that a server leaves to each request."""

    num_beams: int | None = flag("Beam search.")
    logprobs: bool = flag("Record each token's logprob.", False)
    top_logprobs: int | None = flag("And those of the likeliest N others.")
    n: int = flag("Samples for each row.", 1)
    json_schema: str | None = flag("Each answer is JSON by this schema, or by that in a .json file.")
    regex: str | None = flag("Each answer matches this pattern in full.")
    choice: tuple[str, ...] | None = flag("Each answer is one of these texts.")
    grammar: str | None = flag("Each answer follows this grammar, or that in a .lark or .gbnf file.")
    seed: int = flag("With a row's number, it seeds that row (default: 42).", 42)

    def sampling(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        return {name: value for name in _SAMPLING if (value := self._setting(name)) != getattr(SamplingFlags, name)}


_SAMPLING = tuple(SamplingFlags.__dataclass_fields__)
_FILE_ENDINGS = {"json_schema": (".json",), "grammar": (".lark", ".gbnf")}
_CONFIG_NAMES = {"max_new_tokens": "max_tokens", "stop_words": "stop"}

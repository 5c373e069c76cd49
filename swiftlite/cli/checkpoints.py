"""From `--model` and `--adapters` to what must be loaded, without loading it."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import xxhash

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.weights.adapter_config import ADAPTER_CONFIG, TOKENIZER_FILES, at_revision, subfolder_hint
from swiftlite.cli.flags import ModelFlags
from swiftlite.data.modelscope_hub import download_model
from swiftlite.data.text import expanded
from swiftlite.templates.model_settings import ModelSettings
from swiftlite.templates.prompting import Prompting, check_together
from swiftlite.templates.saved_arguments import SavedArguments, read_object

_MERGING_BACKENDS = ("lmdeploy", "sglang", "xllm")  # which cannot keep an adapter apart
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# Not the optimiser's state, nor anything else that a trainer or a user leaves in the folder.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "model*.safetensors", "pytorch_model*.bin", "adapter_*"),
    *TOKENIZER_FILES,
)


@dataclass(frozen=True)
class ModelSource:
    name: str
    folder: Path  # for a hub id, the snapshot of one commit, which may not have the weights yet
    is_local: bool

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file()

    @property
    def adapter_config(self) -> dict[str, Any]:
        return read_object(self.folder / ADAPTER_CONFIG)

    @property
    def location(self) -> str:
        return str(self.folder) if self.is_local else self.name

    @cached_property
    def digest(self) -> str:
        """By content, since a job may resume from a copy on another machine, and a trainer may save over a folder."""
        return self.digest_of(_MODEL_FILES)

    def digest_of(self, patterns: tuple[str, ...]) -> str:
        if not self.is_local:
            return self.folder.name
        digest = xxhash.xxh3_64()
        for path in sorted({path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()}):
            digest.update(path.name.encode())
            with path.open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
        return digest.hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    base: ModelSource
    adapter: ModelSource | None
    merges: bool  # the adapter goes into the engine's own model: into its weights, or on top of quantised ones
    prompting: Prompting
    saved: SavedArguments | None
    served_adapter: str | None = None  # its name on the server that `base` is
    settings: ModelSettings = field(default_factory=ModelSettings)
    prompt_flags: dict[str, Any] = field(default_factory=dict)  # which override a server's
    merge_lora: bool | None = None  # as for `load_engine`: True accepts what a merge rounds away

    @property
    def name(self) -> str:
        return self.served_adapter or (self.adapter or self.base).name

    @property
    def short_name(self) -> str:
        return Path(self.name).absolute().name

    @property
    def tokenizer(self) -> str | None:
        """The adapter's own, if it was saved with one."""
        if self.adapter and any(any(self.adapter.folder.glob(name)) for name in TOKENIZER_FILES):
            return str(self.adapter.folder)
        return None

    @property
    def digest(self) -> str:
        parts = [self.base.digest, *([self.adapter.digest] if self.adapter else [])]
        return xxhash.xxh3_64_hexdigest(" ".join(parts).encode())

    @property
    def processor_digest(self) -> str:
        """Apart from the model's, since it decides only the answers about images."""
        parts = [source.digest_of(_PROCESSOR_FILES) for source in (self.base, self.adapter) if source]
        return xxhash.xxh3_64_hexdigest(" ".join(parts).encode())


def find_checkpoints(
    flags: ModelFlags, *, merge_needs_adapter: bool = True, as_trained: bool = True
) -> list[Checkpoint]:
    """With adapters, `--model` is their base and not a checkpoint of its own.

    Without `as_trained`, an args.json gives only the base model's name and the prompt, and flags may have no effect.
    """
    if as_trained:
        check_together(flags.prompting())
    if flags.ignore_plugins and (not flags.load_args or flags.backend == "remote"):
        raise InvalidRequestError("--ignore_plugins is about a checkpoint's args.json, and none is read: drop it")
    if flags.backend == "remote":
        return _served(flags)
    if not flags.model and not flags.adapters:
        raise InvalidRequestError("name a model with --model, or a LoRA checkpoint with --adapters")
    if flags.adapters and len(flags.model) > 1:
        raise InvalidRequestError("--adapters take one --model as their base: to mix kinds, list them all in --model")
    checkpoint = partial(_checkpoint, flags=flags, as_trained=as_trained)
    models = [_find(name, flags) for name in flags.model]
    if not flags.adapters:
        if flags.merge_lora and merge_needs_adapter and not any(model.is_adapter for model in models):
            raise InvalidRequestError("--merge_lora needs a LoRA checkpoint: name it with --adapters")
        return [checkpoint(None, model) if model.is_adapter else checkpoint(model, None) for model in models]
    adapters = [_find(name, flags) for name in flags.adapters]
    for adapter in adapters:
        if not adapter.is_adapter:
            raise InvalidRequestError(f"{adapter.name} has no {ADAPTER_CONFIG}: pass a full checkpoint as --model")
    return [checkpoint(models[0] if models else None, adapter) for adapter in adapters]


def _served(flags: ModelFlags) -> list[Checkpoint]:
    if len(flags.model) != 1:
        raise InvalidRequestError("--infer_backend remote takes one server's URL as --model")
    for name in ("merge_lora", "max_pixels"):
        if getattr(flags, name) != getattr(ModelFlags, name):
            raise UnsupportedError(f"--{name} does not go with --infer_backend remote: give it to the server")
    server = ModelSource(flags.model[0].rstrip("/").removesuffix("/v1"), Path(), is_local=False)
    given = flags.prompting()
    return [
        Checkpoint(server, None, False, Prompting(**given), None, name, prompt_flags=given)
        for name in flags.adapters or [None]
    ]


def _checkpoint(
    base: ModelSource | None, adapter: ModelSource | None, flags: ModelFlags, as_trained: bool
) -> Checkpoint:
    folders = [source.folder for source in (adapter, base) if source and (source.is_local or source is adapter)]
    saved = SavedArguments.find(*folders, ignore_plugins=flags.ignore_plugins) if flags.load_args else None
    if saved and as_trained:
        saved.check()
    prompting = Prompting(**(saved.prompting() if saved else {}) | flags.prompting())
    if base is None:
        assert adapter is not None
        base = _base_of(adapter, saved, flags)
    if base.is_adapter:
        raise UnsupportedError(f"the base model {base.name} is itself an adapter, and adapters do not stack")
    settings = ModelSettings()
    if as_trained:
        if saved and adapter and not expanded(base.name).is_dir():
            saved.check_revision()
        config = read_object(base.folder / "config.json")
        settings = ModelSettings.of(
            config, saved, flags.engine_options(), flags.max_pixels, installed_template=prompting.needs_ms_swift
        )
    if saved and adapter and settings.quantization and flags.merge_lora:
        raise saved.refusal("quantises the base model, which no adapter can be merged into: drop --merge_lora")
    merges = flags.merge_lora or flags.backend in _MERGING_BACKENDS or settings.quantization is not None
    merges = merges and adapter is not None
    return Checkpoint(base, adapter, merges, prompting, saved, settings=settings, merge_lora=flags.merge_lora or None)


def _base_of(adapter: ModelSource, saved: SavedArguments | None, flags: ModelFlags) -> ModelSource:
    name = (saved and saved.base_model()) or adapter.adapter_config.get("base_model_name_or_path")
    try:
        return _find(str(name or ""), flags, adapter.adapter_config.get("revision"))
    except InvalidRequestError as error:
        raise InvalidRequestError(f"name the base model of {adapter.name} with --model, since {error}") from error


def _find(name: str, flags: ModelFlags, revision: str | None = None) -> ModelSource:
    folder = expanded(name)
    if name and folder.is_dir():
        return _in_folder(name, folder)
    if not name or name.startswith((".", "/", "~")) or name.count("/") > 1 or folder.exists():
        raise InvalidRequestError(f"there is no model folder {name!r}")
    if not flags.use_hf:
        return _in_folder(name, download_model(name, revision))
    folder, is_pinned = _snapshot(name, revision)
    return ModelSource(name, folder, is_local=is_pinned)


def _in_folder(name: str, folder: Path) -> ModelSource:
    if not any((folder / file).is_file() for file in ("config.json", ADAPTER_CONFIG)):
        inner = sorted(path.name for path in folder.glob("checkpoint-*"))
        hint = f": choose one of its checkpoints, such as {inner[-1]}" if inner else subfolder_hint(folder)
        raise InvalidRequestError(f"{name} has no config.json or {ADAPTER_CONFIG}{hint}")
    return ModelSource(name, folder, is_local=True)


def _snapshot(name: str, revision: str | None) -> tuple[Path, bool]:
    """The folder, and whether it has the whole model, as it must for a revision that the name does not stand for."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        if (pinned := at_revision(name, revision)) != name:
            return Path(pinned), True
        try:
            return Path(huggingface_hub.hf_hub_download(name, "config.json")).parent, False
        except EntryNotFoundError:
            huggingface_hub.hf_hub_download(name, ADAPTER_CONFIG)
            wanted = ["adapter_*", "args.json", *TOKENIZER_FILES]
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted)), False
    except Exception as error:  # the hub and its HTTP library each have errors of their own
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        raise InvalidRequestError(f"{name!r} is not a folder, and the hub has no such model ({reason})") from error

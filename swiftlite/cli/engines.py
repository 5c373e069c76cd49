"""One engine for a command's checkpoints. The next one's weights are loaded into it wherever nothing else differs."""

import contextlib
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from infer_engines.backends.base import ModelRequest
from infer_engines.errors import UnsupportedError, WeightSyncError
from infer_engines.protocol import Capability, InferEngine
from infer_engines.registry import load_engine
from infer_engines.requests import AdapterRequest, RequestConfig
from infer_engines.weights.adapter_config import ADAPTER_CONFIG, TOKENIZER_FILES
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.cli.checkpoints import Checkpoint
from swiftlite.cli.flags import SamplingFlags
from swiftlite.cli.output import say
from swiftlite.templates.image_sizes import resizing_for
from swiftlite.templates.prompting import Prompting

# Saving a model changes these, and none reaches an answer. The ids that do are in the generation config.
_INCIDENTAL = {"_name_or_path", "transformers_version", "use_cache", "_from_model_config", "_commit_hash"}


class EngineLoader(contextlib.ExitStack):
    def __init__(self, options: dict[str, Any], checkpoints: list[Checkpoint]) -> None:
        super().__init__()
        self.options = options  # as the user gave them
        self._options = dict(options)
        self._engine: InferEngine | None = None
        self._loaded: Checkpoint | None = None
        self._needs_own_model: set[str] = set()
        self._is_remote = options["backend"] == "remote"
        self._served_version: int | None = None  # of a server's weights, as the command found them
        if "NPROC_PER_NODE" in os.environ and "replicas" not in options:
            say("NPROC_PER_NODE is set, and one engine runs: for several, pass --replicas.")
        adapters = [checkpoint.adapter for checkpoint in checkpoints if checkpoint.adapter and not checkpoint.merges]
        if adapters and options["backend"] == "vllm":
            from infer_engines.backends.vllm.adapters import lora_options
            from infer_engines.weights.checkpoints import saved_rank

            self._options = lora_options(max(saved_rank(str(adapter.folder)) for adapter in adapters)) | options

    def runner(self, checkpoint: Checkpoint, config: RequestConfig) -> BatchRunner:
        checkpoint = self.runnable(checkpoint)
        engine, request = self._load(checkpoint), _adapter_request(checkpoint)
        if checkpoint.served_adapter is not None:
            request = AdapterRequest(checkpoint.served_adapter)
        if Capability.SEED not in engine.capabilities and config.seed == SamplingFlags.seed:
            say(f"The {self.options['backend']} backend takes no seed, so its samples will not repeat.")
            config = replace(config, seed=None)
        prompting = _served_prompting(engine, checkpoint) if self._is_remote else checkpoint.prompting
        prompting = prompting.with_tokenizer(engine.tokenizer, getattr(engine, "vision", None))
        return BatchRunner(engine, config, prompting, request, self._served_version)

    def runnable(self, checkpoint: Checkpoint) -> Checkpoint:
        """An adapter that cannot run beside its base becomes the engine's own model, as in `load_engine`."""
        if (request := _adapter_request(checkpoint)) is None:
            return checkpoint
        if checkpoint.name not in self._needs_own_model:
            if (reason := _why_not_beside(self._load(checkpoint), request)) is None:
                return checkpoint
            say(f"{checkpoint.name} is loaded as a model of its own, since {reason}.")
            self._needs_own_model.add(checkpoint.name)
            self._discard()
        return replace(checkpoint, merges=True)

    def identity(self, checkpoint: Checkpoint, *, with_images: bool) -> dict[str, object]:
        """What tells its answers from another model's. A server's files cannot be read, so its process stands in."""
        if self._is_remote:
            server_id = self._load(checkpoint).server_id
            adapter = {"adapter": checkpoint.served_adapter} if checkpoint.served_adapter else {}
            return {"server": server_id, "weight_version": self._served_version, **adapter}
        processor = {"processor": checkpoint.processor_digest} if with_images else {}
        return {"model": checkpoint.digest, **processor, **checkpoint.settings.stamp(with_images=with_images)}

    def _load(self, checkpoint: Checkpoint) -> InferEngine:
        if self._engine is None or not self._reload(self._engine, checkpoint):
            self._discard()
            settings = checkpoint.settings
            options = self._options | {"tokenizer": checkpoint.tokenizer, "merge_lora": checkpoint.merge_lora}
            weights = checkpoint.base.location if settings.quantization else self._weights(checkpoint)
            adapter = str(checkpoint.adapter.folder) if checkpoint.adapter else None
            self._engine = self.enter_context(load_engine(**settings.engine_arguments(weights, adapter, options)))
            if self._is_remote:
                self._served_version = self._engine.weight_version
                _check_served_sizes(self._engine)
        self._loaded = checkpoint
        return self._engine

    def _discard(self) -> None:
        self.close()
        self._engine = None

    def _reload(self, engine: InferEngine, checkpoint: Checkpoint) -> bool:
        assert self._loaded is not None
        if self._is_remote:
            return True
        theirs, ours = self._fingerprint(checkpoint), self._fingerprint(self._loaded)
        if differing := [name for name in ours if ours[name] != theirs[name]]:
            say(f"{checkpoint.name} has another {' and '.join(differing)}, so it gets a new engine.")
            return False
        if checkpoint.base == self._loaded.base and not (checkpoint.merges or self._loaded.merges):
            return True
        if checkpoint.settings.quantization or Capability.WEIGHT_UPDATE not in engine.capabilities:
            return False
        try:
            report = engine.update_weights(self._weights(checkpoint), merge_lora=checkpoint.merge_lora)
        except WeightSyncError as error:
            say(f"{checkpoint.name} gets a new engine, since {error}")
            return False
        say(f"Reloaded the weights from {checkpoint.name} in {report.seconds:.1f} s.")
        return True

    def _weights(self, checkpoint: Checkpoint) -> str:
        if not (checkpoint.merges and checkpoint.adapter):
            return checkpoint.base.location
        # An adapter's folder is merged into the base that it names, which may have moved since.
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="swiftlite-")))
        source = checkpoint.adapter.folder
        for file in {file for pattern in ("adapter_model.*", *TOKENIZER_FILES) for file in source.glob(pattern)}:
            (folder / file.name).symlink_to(file.resolve())
        config = checkpoint.adapter.adapter_config | {"base_model_name_or_path": checkpoint.base.location}
        config["revision"] = None  # `base` is at the revision already, or is one that the user has named
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
        return str(folder)

    def _fingerprint(self, checkpoint: Checkpoint) -> dict[str, object]:
        """What decides the answers besides the weights, and so what a reload would leave as it was."""
        import transformers

        from infer_engines.models.loading import load_tokenizer, reading_model
        from infer_engines.models.processors import load_processor

        base, trusted = checkpoint.base.location, self._options["trust_remote_code"]
        with reading_model(base):
            config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trusted)
            try:
                generation = transformers.GenerationConfig.from_pretrained(base)
            except OSError:
                generation = transformers.GenerationConfig.from_model_config(config)
            request = ModelRequest(base, checkpoint.tokenizer, "auto", "auto", None, None, trusted)
            tokenizer, processor = load_tokenizer(request, [base]), load_processor(request, [base], config)
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else "{}"
        return {
            "dtype": checkpoint.settings.dtype,
            "quantization": checkpoint.settings.quantization,
            "image size": checkpoint.settings.resizing,
            "config": _without(config.to_dict(), *(["dtype", "torch_dtype"] if "dtype" in self._options else [])),
            "generation config": _without(generation.to_dict()),
            "tokenizer": (
                _without(json.loads(rules), "padding", "truncation") or tokenizer.get_vocab(),
                tokenizer.special_tokens_map,
                tokenizer.chat_template,
            ),
            "processor": isinstance(processor, transformers.ProcessorMixin)
            and (processor.to_dict(), processor.image_processor.to_dict(), processor.chat_template),
        }


def _adapter_request(checkpoint: Checkpoint) -> AdapterRequest | None:
    adapter = None if checkpoint.merges else checkpoint.adapter
    return AdapterRequest(adapter.name, adapter.folder.resolve()) if adapter else None


def _why_not_beside(engine: Any, request: AdapterRequest) -> str | None:
    """The engine keeps what it reads here for the requests."""
    from infer_engines.weights.checkpoints import size_for_tokenizer
    from infer_engines.weights.merging import HOW_TO_MERGE
    from infer_engines.weights.resizing import OtherShapeError

    size = engine.core.backend.info.vocab_size
    try:
        engine.core.find_adapter(request)
    except UnsupportedError as error:
        return str(error).removesuffix(HOW_TO_MERGE)
    except OtherShapeError:
        return "its model has another shape than its base"
    return None if size_for_tokenizer(str(request.path), size) == size else "it has tokens that its base lacks"


def _served_prompting(engine: Any, checkpoint: Checkpoint) -> Prompting:
    """As on the server, an adapter that a trainer has sent is prompted like the base."""
    served = engine.core.backend.prompting
    return Prompting(**served.get(checkpoint.served_adapter, served[engine.model_name]) | checkpoint.prompt_flags)


def _check_served_sizes(engine: Any) -> None:
    asked = resizing_for(engine.core.backend.config_layout.skeleton.config.to_dict(), None, None)
    if asked and engine.vision and asked != replace(engine.vision.resizing, max_pixels=None):
        raise UnsupportedError(
            "MAX_PIXELS or its like is set, and the server has other sizes: set it there, or unset it"
        )


def _without(settings: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _INCIDENTAL and name not in names}

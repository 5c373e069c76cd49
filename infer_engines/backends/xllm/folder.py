"""The temporary checkpoint that xLLM loads, since it takes weights only from disk."""

import itertools
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from infer_engines.backends.external.checkpoint import Checkpoint, local_folder
from infer_engines.backends.xllm.id_tokenizer import IdTokenizer
from infer_engines.errors import InvalidRequestError, WeightSyncError
from infer_engines.lora import Weight
from infer_engines.models.loading import reading_model
from infer_engines.weights.names import Faults
from infer_engines.weights.sources import Source
from infer_engines.weights.transfer.grouping import GroupWriter, Tensors


class ModelFolder:
    """At first it links to the checkpoint's tensors. Each update makes a new one, and deletes the last."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.has_weights = False
        self.tokenizer = IdTokenizer(checkpoint.info, checkpoint.config)
        self.layout = checkpoint.layout
        self._checkpoint = checkpoint
        self._names = map(str, itertools.count())
        with reading_model(checkpoint.place):
            original = Path(local_folder(checkpoint.place, ["*.json", "model*.safetensors"]))
            saved = json.loads((original / "config.json").read_bytes())
        self.config = _config_for_xllm(checkpoint, saved)
        self.path = self.new_path()
        self._linked: dict[Path, tuple[int, int] | None] = {}
        if not checkpoint.has_weights:
            return
        has_dtype = self.config["dtype"] == (saved.get("dtype") or saved.get("torch_dtype"))
        if any(original.glob("*.safetensors")) and (has_dtype or checkpoint.is_quantised):
            self._linked = {file: _stamp(file) for file in _link_weights(original, self.path)}
            self.has_weights = True
        else:
            writer = FolderWriter(self, on_saved=lambda: None)
            writer.begin()
            for weight in self._read(checkpoint.place):
                writer.write(weight)
            writer.commit()

    def current_weights(self) -> Iterable[Weight]:
        self.check_unchanged()
        return self._read(str(self.path)) if self.has_weights else ()

    def switch_to(self, path: Path) -> None:
        shutil.rmtree(self.path)
        self.path, self._linked, self.has_weights = path, {}, True

    def check_unchanged(self) -> None:
        for file in (file for file, stamp in self._linked.items() if _stamp(file) != stamp):
            raise WeightSyncError(
                f"xLLM must read its weights again, and {file} has changed since it loaded them: send a complete update"
            )

    def for_draft(self, place: str) -> str:
        """xLLM wants the two models' tokenizers alike."""
        if not Path(place, "config.json").is_file():
            raise InvalidRequestError(f"draft_model must be the folder of a model, and {place!r} has no config.json")
        (path := Path(self._checkpoint.scratch.name, "draft")).mkdir()
        shutil.copy(Path(place, "config.json"), path)
        _link_weights(Path(place), path)
        self.tokenizer.save(path)
        return str(path)

    def new_path(self) -> Path:
        """A folder with everything but the weights."""
        (path := Path(self._checkpoint.scratch.name, next(self._names))).mkdir()
        (path / "config.json").write_text(json.dumps(self.config))
        self.tokenizer.save(path)
        if vision := self._checkpoint.info.vision:
            vision.processor.image_processor.save_pretrained(path)
        return path

    def _read(self, place: str) -> Iterator[Weight]:
        return (weight for weight in Source(place).weights(self.layout, Faults()) if weight.name in self.layout.specs)


class FolderWriter(GroupWriter):
    """xLLM loads only whole models, so a partial update takes the rest from the last."""

    def __init__(self, folder: ModelFolder, on_saved: Callable[[], None]) -> None:
        super().__init__(folder.layout)
        self._folder, self._on_saved = folder, on_saved
        self._path = folder.path
        self._file_names = (f"model-{number:05}.safetensors" for number in itertools.count())
        self._files: dict[str, str] = {}

    def begin(self) -> None:
        self._path = self._folder.new_path()

    def send(self, bucket: Tensors) -> None:
        file = next(self._file_names)
        save_file({name: tensor.contiguous() for name, tensor in bucket.items()}, self._path / file, {"format": "pt"})
        self._files |= dict.fromkeys(bucket, file)

    def commit(self) -> int:
        copied, specs = self.bytes, self._layout.specs
        if lacking := {spec.owner for spec in specs.values()} - self.received:
            for weight in self._folder.current_weights():
                if specs[weight.name].owner in lacking:
                    self.write(weight)
        if lacking := lacking - self.received:
            raise WeightSyncError(f"xLLM needs every tensor, and the checkpoint lacks {min(lacking)}")
        self.flush()
        index = {"metadata": {}, "weight_map": self._files}
        (self._path / "model.safetensors.index.json").write_text(json.dumps(index))
        self._folder.switch_to(self._path)
        self._on_saved()
        return copied

    def abort(self) -> None:
        if self._path != self._folder.path:
            shutil.rmtree(self._path)


def _link_weights(original: Path, path: Path) -> list[Path]:
    """xLLM reads every safetensors file that it finds, also one that is left from an earlier save."""
    single, index = original / "model.safetensors", original / "model.safetensors.index.json"
    if single.is_file():
        files = [single]
    elif index.is_file():
        files = [index, *(original / name for name in set(json.loads(index.read_bytes())["weight_map"].values()))]
    else:
        files = [*original.glob("*.safetensors")]
    for file in (*files, *original.glob("quant*.json")):
        if not file.is_file():
            raise InvalidRequestError(f"{original} lacks {file.name}")
        (path / file.name).symlink_to(file.absolute())
    return files


def _stamp(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_mtime_ns, file.stat().st_size) if file.is_file() else None


def _config_for_xllm(checkpoint: Checkpoint, as_saved: dict[str, Any]) -> dict[str, Any]:
    """For most models it knows only the names of transformers 4, and takes a default for any that it misses."""
    config = checkpoint.config
    settings = _with_old_names(config.to_dict() | as_saved, config)
    if text := settings.get("text_config"):
        text = settings["text_config"] = _with_old_names(text, config.get_text_config())
        settings = text | {name: value for name, value in settings.items() if value is not None}
    for part in filter(None, (settings, text)):
        part.update(dict.fromkeys(("dtype", "torch_dtype"), checkpoint.dtype_name))
    return settings


def _with_old_names(settings: dict[str, Any], config: Any) -> dict[str, Any]:
    old = {alias: settings[name] for alias, name in config.attribute_map.items() if name in settings}
    rope = dict(settings.get("rope_parameters") or {})
    if "rope_theta" in rope:
        old["rope_theta"] = rope.pop("rope_theta")
        if rope.keys() - {"rope_type", "type"}:
            old["rope_scaling"] = {"type": rope.get("rope_type")} | rope
    settings = settings | {name: value for name, value in old.items() if settings.get(name) is None}
    scaling = settings.get("rope_scaling") or {}
    if "mrope_section" in scaling and scaling.get("type", "default") == "default":
        settings["rope_scaling"] = scaling | {"type": "mrope"}
    return settings

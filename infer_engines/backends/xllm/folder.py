"""The temporary checkpoint that xLLM loads, since it takes weights only from disk."""

import itertools
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.xllm import configs
from infer_engines.backends.xllm.id_tokenizer import Spelling
from infer_engines.errors import InvalidRequestError, WeightSyncError
from infer_engines.models.loading import reading_model
from infer_engines.weights.faults import Faults
from infer_engines.weights.sources import Source
from infer_engines.weights.transfer.grouping import Regrouping, Tensors, buckets


class ModelFolder:
    """At first it links to the checkpoint's tensors. Each update makes a new one, and deletes the last."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.has_weights = checkpoint.has_weights
        self.spelling = Spelling(checkpoint.info, checkpoint.layout.skeleton.config)
        self._checkpoint, self._layout = checkpoint, checkpoint.layout
        self._names = map(str, itertools.count())
        with reading_model(checkpoint.place):
            original = _local(checkpoint.place)
            saved = json.loads((original / "config.json").read_bytes())
        self.config = configs.for_xllm(self._layout.skeleton.config, saved, checkpoint.dtype)
        self.path = self._new()
        self._linked: dict[Path, tuple[int, int] | None] = {}
        if not self.has_weights:
            return
        has_dtype = self.config["dtype"] == (saved.get("dtype") or saved.get("torch_dtype"))
        if any(original.glob("*.safetensors")) and (has_dtype or checkpoint.is_quantised):
            self._linked = {file: _stamp(file) for file in _link_weights(original, self.path)}
        else:
            self._save(self.path, self._groups(Regrouping(self._layout), self._read(checkpoint.place)))

    def write(self, weights: Iterable[tuple[str, Tensor]]) -> int:
        """xLLM loads only whole models, so a partial update takes the rest from the last. Returns the bytes sent."""
        regrouping, sent, size = Regrouping(self._layout), set(), 0
        specs = self._layout.specs

        def completed() -> Iterator[tuple[str, Tensor]]:
            nonlocal size
            for name, tensor in weights:
                sent.add(specs[name].owner)
                yield name, tensor
            size = regrouping.bytes
            if any(spec.owner not in sent for spec in specs.values()):
                self.check_unchanged()
                yield from (pair for pair in self._read(str(self.path)) if specs[pair[0]].owner not in sent)

        path = self._new()
        try:
            self._save(path, self._groups(regrouping, completed()))
        except BaseException:
            shutil.rmtree(path)
            raise
        shutil.rmtree(self.path)
        self.path, self._linked, self.has_weights = path, {}, True
        return size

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
        self.spelling.save(path)
        return str(path)

    def _new(self) -> Path:
        (path := Path(self._checkpoint.scratch.name, next(self._names))).mkdir()
        (path / "config.json").write_text(json.dumps(self.config))
        self.spelling.save(path)
        if vision := self._checkpoint.info.vision:
            vision.processor.image_processor.save_pretrained(path)
        return path

    def _read(self, place: str) -> Iterator[tuple[str, Tensor]]:
        weights = Source(place).weights(self._layout, Faults())
        return ((weight.name, weight.tensor) for weight in weights if weight.name in self._layout.specs)

    def _groups(self, regrouping: Regrouping, weights: Iterable[tuple[str, Tensor]]) -> Iterator[Tensors]:
        lacking = {spec.owner for spec in self._layout.specs.values()}
        for group in regrouping.whole_groups(weights):
            lacking -= group.keys()
            yield self._layout.conversions.as_saved(group)
        if lacking := lacking.difference(*regrouping.unfinished.values()):
            raise WeightSyncError(f"xLLM needs every tensor, and the checkpoint lacks {min(lacking)}")

    @staticmethod
    def _save(path: Path, groups: Iterable[Tensors]) -> None:
        files: dict[str, str] = {}
        for number, bucket in enumerate(buckets(groups)):
            file = f"model-{number:05}.safetensors"
            save_file({name: tensor.contiguous() for name, tensor in bucket.items()}, path / file, {"format": "pt"})
            files |= dict.fromkeys(bucket, file)
        (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _local(place: str) -> Path:
    import huggingface_hub

    if Path(place).is_dir():
        return Path(place)
    return Path(huggingface_hub.snapshot_download(place, allow_patterns=["*.json", "model*.safetensors"]))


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

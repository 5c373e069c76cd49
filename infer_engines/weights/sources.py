"""Whatever a trainer hands over, as one stream of weights."""

import contextlib
import itertools
import os
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self, get_args

import torch
from torch import Tensor, nn

from infer_engines import checks
from infer_engines.errors import WeightSyncError
from infer_engines.lora import AdapterWeights, Weight
from infer_engines.weights import checkpoints, forwards, resizing, sharding, text_only
from infer_engines.weights.layout import Layout
from infer_engines.weights.merging import no_bias_error
from infer_engines.weights.modules import unwrap
from infer_engines.weights.names import Faults, translate
from infer_engines.weights.reading import read_adapter, read_base, read_peft_tensors

Part = Literal["all", "base", "adapter"]
Merge = Callable[[Weight], Weight]


class Source:
    """Use it as a context. If the source is sharded, an error anywhere in the block is raised on every rank."""

    def __init__(self, given: object, part: Part = "all") -> None:
        if isinstance(given, GatheredWeights) and not given.started:
            part = given.part if part == "all" else part
            given = given.model
        if isinstance(given, bytes | Tensor) or not isinstance(given, nn.Module | os.PathLike | Iterable):
            raise WeightSyncError(
                "weights come from a module, a state_dict, (name, tensor) pairs or a folder, "
                f"not a {type(given).__name__}"
            )
        self.part = part
        self.module = given if isinstance(given, nn.Module) else None
        self.folder = os.fspath(given) if isinstance(given, str | os.PathLike) else None
        self._model = given.model if isinstance(given, _Reading) else self.module
        self._pairs = given.items() if isinstance(given, Mapping) else given
        self._is_lazy = not isinstance(given, nn.Module | str | os.PathLike | Mapping | list | tuple)
        self.sharded = not self._is_lazy and self._holds_shards()
        self._ranks = sharding.Ranks()
        self._reading: Generator[Weight, None, None] | None = None
        self._peft_tensors: AdapterWeights | None = None
        self._differing: list[str] | None = None  # of a sharded module, as `forwards.compare` gives them
        if self.folder is not None and not Path(self.folder).is_dir():
            raise WeightSyncError(f"there is no checkpoint folder {self.folder!r}")

    @property
    def can_be_read_twice(self) -> bool:
        return not (self._is_lazy or self.sharded)

    @property
    def may_gather(self) -> bool:
        """An iterator does not show ahead whether it has shards."""
        return self.sharded or (self._is_lazy and sharding.has_other_ranks())

    @property
    def team(self) -> int | None:
        """A number that only the ranks which read this source together have. None before the first gather."""
        return self._ranks.team

    def __enter__(self) -> Self:
        self._grad_mode = torch.is_grad_enabled()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self.finish()
            else:
                self._tell_other_ranks(error)
        finally:
            if self._reading is not None:
                self._reading.close()
            torch.set_grad_enabled(self._grad_mode)  # Ctrl-C can skip the exit of a `no_grad`

    def finish(self, place: str = "has read all of its weights") -> None:
        """Raises unless every rank has come to the same place."""
        self._ranks.part(place)

    def as_given(self) -> Iterator[Weight]:
        """Under the source's own names. Not for a folder."""
        self._reading = self._read()
        return _Reading(self._reading, self.module)

    def weights(self, layout: Layout, faults: Faults, merge: Merge = Weight.merged) -> Iterator[Weight]:
        """Under the engine's names. `merge` is for the pieces of a tensor that the engine has fused."""
        if self.folder is not None:
            return _read_folder(self.folder, self.peft_tensors(layout), layout, faults)
        if self._model is not None and layout.has_text_model:
            return translate(_completed(self.as_given(), self._model, layout), layout, faults, merge, saved=False)
        return translate(self.as_given(), layout, faults, merge, saved=False)

    def peft_tensors(self, layout: Layout | None) -> AdapterWeights:
        """What a PEFT model or checkpoint adds to its base. They are read first, and `weights` puts them on it."""
        if self._peft_tensors is None:
            self._peft_tensors = AdapterWeights({}, {})
            if self.module is not None and self.part != "base":
                self._run_sharded_model()
                self._peft_tensors = read_peft_tensors(self.module, self._ranks)
            elif self.folder is not None and layout is not None and checkpoints.adapter_base(self.folder):
                self._peft_tensors = checkpoints.load_adapter(self.folder, layout.skeleton, with_base=True)
        return self._peft_tensors if layout is None else self._peft_tensors.renamed(layout.own_name)

    def leave_out(self, apart: AdapterWeights) -> None:
        """From now on, the weights come without this part of `peft_tensors`, which is all of it or its LoRAs."""
        self._peft_tensors = AdapterWeights({}, {} if apart.replaced else self.peft_tensors(None).replaced)

    def adapter(self, layout: Layout | None) -> tuple[AdapterWeights, Weight | None]:
        """All that is trained, and a tensor of the base that it was trained on if the source has one."""
        if self.folder is not None and layout is not None:
            return checkpoints.load_adapter(self.folder, layout.skeleton), None
        if self.module is None:
            raise WeightSyncError(
                "bare tensors lack an adapter's scaling: pass the PEFT model itself, or its saved folder"
            )
        self._run_sharded_model()
        adapter, base = read_adapter(self.module, self._ranks)
        if layout is None:
            return adapter, base
        return adapter.renamed(layout.own_name), base and replace(base, name=layout.own_name(base.name))

    def check_forwards(self, engine_hooks: Collection[forwards.Hook] | None) -> None:
        """Raises if the module computes something else than the engine. `forwards.find_overrides` takes the hooks."""
        if self.module is None or self.sharded:
            forwards.refuse(self._run_sharded_model())
        elif overrides := forwards.find_overrides(self.module, engine_hooks):
            forwards.refuse(forwards.compare(self.module, overrides))

    def _run_sharded_model(self) -> list[str]:
        """Before the first gather. Its forward pass is collective, so all ranks run it if one has to."""
        if self.sharded and self.module is not None and self._differing is None:
            self._differing, overrides = [], forwards.find_overrides(self.module, ())
            if self._ranks.any(self.module, bool(overrides)):
                self._differing = forwards.compare(self.module, overrides)
        return self._differing or []

    def _read(self) -> Generator[Weight, None, None]:
        if self.module is not None:
            self._run_sharded_model()
            adapter = self.peft_tensors(None)
            for weight in read_base(self.module, self._ranks):
                if weight.adapted and self.part == "base":
                    raise WeightSyncError("the adapter is merged into the base: call unmerge_adapter() first")
                yield adapter.on(weight)
            return
        assert isinstance(self._pairs, Iterable)
        for item in self._pairs:
            match item:
                case (str(name), Tensor() as tensor):
                    # Of loose tensors, only a DTensor says by itself that every rank is here to gather it.
                    yield Weight(name, self._ranks.whole(name, tensor) if sharding.is_dtensor(tensor) else tensor)
                case Weight():  # already read, as by a remote client or the parity check
                    yield item
                case (str(name), other):
                    raise WeightSyncError(f"{name!r} is a {type(other).__name__}, not a tensor")
                case _:
                    raise WeightSyncError(f"a source yields (name, tensor) pairs, not a {type(item).__name__}")

    def _holds_shards(self) -> bool:
        if self.module is not None:
            return sharding.is_sharded(self.module)
        assert isinstance(self._pairs, Iterable | os.PathLike)
        pairs = () if isinstance(self._pairs, str | os.PathLike) else self._pairs
        return any(isinstance(pair, tuple | list) and any(map(sharding.is_dtensor, pair)) for pair in pairs)

    def _tell_other_ranks(self, error: BaseException) -> None:
        self._ranks.fail(error)
        with contextlib.suppress(Exception):  # our own error is the one to raise
            if not self._ranks.have_met and self.may_gather:
                for _ in self._reading or self.as_given():  # up to the first gather, where the others wait
                    pass
            self.finish()


def failing_on_all_ranks(model: object) -> contextlib.AbstractContextManager[object]:
    """If `model` is a sharded module, an error in the block is raised on each of its ranks."""
    return Source(model) if isinstance(model, nn.Module) else contextlib.nullcontext()


class _Reading(Iterator[Weight]):
    """A source's weights, which remember their module for the `Source` that they are passed on to."""

    def __init__(self, weights: Iterator[Weight], model: nn.Module | None) -> None:
        self.model = model
        self._weights = weights

    def __next__(self) -> Weight:
        return next(self._weights)


def _completed(weights: Iterator[Weight], model: nn.Module, layout: Layout) -> Iterator[Weight]:
    """A text-only model's weights, and then what it has left in its multimodal checkpoint, such as the encoder."""
    names = []
    for weight in weights:
        names.append(weight.name)
        yield weight
    if (place := getattr(unwrap(model), "name_or_path", "")) and text_only.are_text_names(names, layout.skeleton):
        lacking = layout.specs.keys() - map(layout.own_name, names)
        with contextlib.suppress(WeightSyncError):  # without that checkpoint, they are reported as missing
            stored = checkpoints.read_tensors(place, lambda name: layout.conversions.locate(name)[0] in lacking)
            for weight in translate(itertools.starmap(Weight, stored), layout, Faults(), saved=True):
                yield replace(weight, optional=True)


def _read_folder(folder: str, adapter: AdapterWeights, layout: Layout, faults: Faults) -> Iterator[Weight]:
    if (base := checkpoints.adapter_base(folder)) is None:
        return translate(itertools.starmap(Weight, checkpoints.read_tensors(folder)), layout, faults, saved=True)
    stored = resizing.with_layers_repeated(checkpoints.read_tensors(base), checkpoints.saved_layer_order(folder))
    weights = translate(itertools.starmap(Weight, stored), layout, faults, saved=True)
    return map(adapter.on, _under_tied_names(_with_trained_vocabulary(weights, folder, layout), layout))


def _with_trained_vocabulary(weights: Iterator[Weight], folder: str, layout: Layout) -> Iterator[Weight]:
    paths, size = resizing.vocabulary_layers(layout.skeleton), resizing.vocab_size_of(layout.skeleton)
    for weight in weights:
        rows = len(weight.tensor) if weight.name.rpartition(".")[0] in paths else size
        if rows != size and checkpoints.trained_vocab_size(folder, layout.skeleton, rows) == size:
            weight = replace(weight, tensor=resizing.resized(weight.tensor, layout.specs[weight.name].shape[0]))
        yield weight


def _under_tied_names(weights: Iterator[Weight], layout: Layout) -> Iterator[Weight]:
    """A checkpoint stores a tied tensor once, and an adapter may treat its names differently."""
    aliases = {name: spec.owner for name, spec in layout.specs.items() if spec.owner != name}
    if getattr(layout.skeleton.config, "tie_word_embeddings", False):  # an earlier merge may have untied the engine's
        embedding, *others = (f"{path}.weight" for path in resizing.vocabulary_layers(layout.skeleton))
        aliases = dict.fromkeys(others, embedding) | aliases
    tied: dict[str, Tensor] = {}
    for weight in weights:
        aliases.pop(weight.name, None)
        if weight.name in aliases.values():
            tied[weight.name] = weight.tensor
        yield weight
    yield from (Weight(name, tied[owner]) for name, owner in aliases.items() if owner in tied)


class GatheredWeights(Iterator[tuple[str, Tensor]]):
    """An engine that is given it unstarted reads the model instead, and so can tell the other ranks of errors."""

    def __init__(self, model: nn.Module, part: Part) -> None:
        self.model = model
        self.part = part
        self.started = False
        self._pairs = _gather(model, part)

    def __next__(self) -> tuple[str, Tensor]:
        self.started = True
        return next(self._pairs)


def _gather(model: nn.Module, part: Part) -> Iterator[tuple[str, Tensor]]:
    with Source(model, part) as source:
        if part == "adapter":
            yield from source.adapter(None)[0].tensors()
            return
        unmerged = set(source.peft_tensors(None).loras)
        for weight in source.as_given():
            unmerged.discard(weight.name)
            yield weight.name, weight.merged().tensor
        if unmerged:
            raise no_bias_error(sorted(unmerged), "pass the model itself")


def gather_weights(model: nn.Module, *, part: Part = "all") -> Iterator[tuple[str, Tensor]]:
    """A trainer's whole tensors under the plain model's names, one at a time, with any LoRA merged in.

    A rank with no engine iterates this while the others update theirs. `part="base"` leaves a PEFT model's adapter
    out, and `part="adapter"` is what `update_weights(model, adapter=name)` reads.
    """
    if not isinstance(model, nn.Module):
        raise checks.refusal("model", "a torch module", model)
    checks.one_of("part", part, get_args(Part))
    return GatheredWeights(model, part)

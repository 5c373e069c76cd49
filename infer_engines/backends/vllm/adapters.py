"""The engine's adapters as vLLM's LoRA, which it reads from folders."""

import json
import shutil
import weakref
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.vllm import worker
from infer_engines.backends.vllm.driver import Driver
from infer_engines.errors import UnsupportedError
from infer_engines.lora import Adapter, AdapterWeights, Lora
from infer_engines.weights.merging import HOW_TO_MERGE
from infer_engines.weights.names import abridged

_MAX_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM has kernels for


def lora_options(rank: int) -> dict[str, Any]:
    """What vLLM needs for adapters of this rank."""
    return {"enable_lora": True, "max_lora_rank": next((size for size in _MAX_RANKS if size >= rank), _MAX_RANKS[-1])}


class LoraAdapters:
    def __init__(self, checkpoint: Checkpoint, driver: Driver) -> None:
        self._root = Path(checkpoint.scratch.name)
        self._max_rank = driver.config.lora_config.max_lora_rank
        self._requests: weakref.WeakKeyDictionary[Adapter, Any] = weakref.WeakKeyDictionary()
        model = checkpoint.layout.skeleton
        driver.on_workers(worker.unwrap_head)
        wrapped = set().union(*driver.on_workers(worker.adaptable_layers, [*dict(model.named_modules())]))
        self._adaptable = {
            f"{name}.weight"
            for name, layer in model.named_modules()
            if name in wrapped and not isinstance(layer, nn.Embedding) and layer is not model.get_output_embeddings()
        }

    def check(self, adapter: AdapterWeights) -> None:
        obstacles = {
            "tensors that are trained whole": list(adapter.replaced),
            "DoRA": [
                name for name, loras in adapter.loras.items() if any(lora.magnitude is not None for lora in loras)
            ],
            "LoRA on these layers": [name for name in adapter.loras if name not in self._adaptable],
            f"a rank above max_lora_rank={self._max_rank}": [
                name for name, loras in adapter.loras.items() if _rank(loras) > self._max_rank
            ],
        }
        for obstacle, names in obstacles.items():
            if names:
                raise UnsupportedError(
                    f"an adapter on the vllm backend cannot have {obstacle} ({abridged(names)}){HOW_TO_MERGE}"
                )

    def request_for(self, adapter: Adapter) -> Any:
        from vllm.lora.request import LoRARequest

        if adapter not in self._requests:
            folder = self._folder(adapter)
            _save(adapter.weights, folder)
            weakref.finalize(adapter, shutil.rmtree, folder, ignore_errors=True)
            self._requests[adapter] = LoRARequest(folder.name, adapter.id, str(folder))
        return self._requests[adapter]

    def refresh(self, adapter: Adapter) -> None:
        if adapter in self._requests:
            _save(adapter.weights, self._folder(adapter))

    def _folder(self, adapter: Adapter) -> Path:
        return self._root / f"adapter-{adapter.id}"


def _rank(loras: tuple[Lora, ...]) -> int:
    return sum(len(lora.down) for lora in loras)


def _save(adapter: AdapterWeights, folder: Path) -> None:
    """vLLM knows one rank and one scale for all layers, so ranks are padded and each scale goes into its matrix."""
    rank = max(map(_rank, adapter.loras.values()))
    layers = {name.removesuffix(".weight"): loras for name, loras in adapter.loras.items()}
    tensors = {}
    for layer, loras in layers.items():
        padding = rank - _rank(loras)
        down = torch.cat([lora.down.float() for lora in loras])  # [rank, in]
        up = torch.cat([lora.up.float() * lora.scale for lora in loras], dim=1)  # [out, rank]
        tensors[f"base_model.model.{layer}.lora_A.weight"] = functional.pad(down, (0, 0, 0, padding))
        tensors[f"base_model.model.{layer}.lora_B.weight"] = functional.pad(up, (0, padding))
    config = {"r": rank, "lora_alpha": rank, "target_modules": sorted({name.rpartition(".")[2] for name in layers})}
    shutil.rmtree(folder, ignore_errors=True)  # vLLM may still have the old file mapped
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))

"""How ms-swift loads a checkpoint's model, where that differs from what the model's own files say."""

import importlib.util
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from infer_engines.errors import InvalidRequestError
from infer_engines.images.resizing import Resizing
from infer_engines.models.spec import ModelRequest
from swiftlite.templates.image_sizes import PLAIN_MODELS, QWEN_PATCH_SIZES, resizing_for
from swiftlite.templates.saved_arguments import SavedArguments

# ms-swift quantises neither the vision encoder and its projector, nor an MoE's routers.
_VISION_MODULES = ("visual", "vision_tower", "multi_modal_projector", "vision_model", "connector")
_ROUTERS = ["mlp.gate", "mlp.shared_expert_gate"]
_MOE_FIELDS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")


@dataclass(frozen=True)
class ModelSettings:
    dtype: str | None = None
    quantization: dict[str, Any] | None = None  # the arguments of a `BitsAndBytesConfig`
    resizing: Resizing = field(default_factory=Resizing)

    @classmethod
    def of(
        cls,
        config: Mapping[str, Any],
        saved: SavedArguments | None,
        options: Mapping[str, Any],
        max_pixels: int | None,
        *,
        installed_template: bool = False,
    ) -> Self:
        """`config` is the base model's config.json, and `options` are those of `load_engine`, which win."""
        resizing = resizing_for(config, saved, max_pixels, installed_template=installed_template)
        if saved is None:
            return cls(resizing=resizing)
        dtype = saved.dtype("torch_dtype")
        if options.get("dtype", "auto") != "auto" or dtype == (config.get("dtype") or config.get("torch_dtype")):
            dtype = None
        # ms-swift runs a merged checkpoint on vLLM and the others as it is stored, and it has no base to differ from.
        is_as_stored = config.get("quantization_config") or (not saved.is_adapter and options["backend"] != "native")
        quantization = None if is_as_stored else saved.quantization()
        if quantization and (obstacle := _why_not_quantised(config, options)):
            raise saved.refusal(f"quantises the base model with bitsandbytes, {obstacle}")
        return cls(dtype, quantization, resizing)

    def stamp(self, *, with_images: bool) -> dict[str, object]:
        """Those that are set, and that can decide an answer."""
        resizing = self.resizing.settings() if with_images else None
        settings = {"dtype": self.dtype, "quantization": self.quantization, "resizing": resizing}
        return {name: value for name, value in settings.items() if value}

    def engine_arguments(self, model: Any, adapter: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `load_engine`. A quantised model is loaded here, with `adapter` on top, for the engine to share."""
        arguments = {"model": model, **options, **({"dtype": self.dtype} if self.dtype else {})}
        if self.resizing:
            arguments["tokenizer"] = self._processor(model, arguments)
        if self.quantization:
            arguments["model"] = _quantised(model, adapter, self.quantization, arguments)
            arguments.pop("dtype", None)
        return arguments

    def _processor(self, model: Any, options: Mapping[str, Any]) -> Any:
        from infer_engines.models import loading
        from infer_engines.models.processors import resizing_processor

        trusted = options.get("trust_remote_code", False)
        request = ModelRequest(model, options.get("tokenizer"), "auto", "auto", None, None, trusted)
        config, places = config_and_places(model, trusted)
        return resizing_processor(request, places, config, loading.load_tokenizer(request, places), self.resizing)


def config_and_places(model: Any, trust_remote_code: bool) -> tuple[Any, list[str | None]]:
    """Of a live module, a model's place or an adapter's. The places are where its tokenizer may be, the base last."""
    import torch
    import transformers

    from infer_engines.models import loading
    from infer_engines.weights.checkpoints import adapter_base

    if isinstance(model, torch.nn.Module):
        module = loading.language_model(model)
        return module.config, [module.name_or_path]
    with loading.reading_model(name := loading.place_of(model)):
        base = adapter_base(name)
        config = transformers.AutoConfig.from_pretrained(base or name, trust_remote_code=trust_remote_code)
    return config, [name, base] if base else [name]


def _why_not_quantised(config: Mapping[str, Any], options: Mapping[str, Any]) -> str | None:
    if options["backend"] != "native" or options.get("replicas") is not None:
        return "which only the native backend does, without replicas"
    if config.get("vision_config") and config.get("model_type") not in (*QWEN_PATCH_SIZES, *PLAIN_MODELS):
        return f"and it is not known which layers of a {config.get('model_type')} model ms-swift leaves out"
    if importlib.util.find_spec("bitsandbytes") is None:
        return "which is not installed: pip install bitsandbytes"
    return None


def _quantised(model: Any, adapter: str | None, quantization: dict[str, Any], options: Mapping[str, Any]) -> Any:
    import torch
    import transformers

    from infer_engines import devices
    from infer_engines.models import loading
    from infer_engines.weights.checkpoints import attach_adapter

    # In 8 bits, each layer's every call would log that it casts its input to float16.
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
    trusted = options.get("trust_remote_code", False)
    config, [base] = config_and_places(model, trusted)
    device = devices.resolve_device(options.get("device", "auto"))
    dtype = devices.parse_dtype(options.get("dtype", "auto")) or loading.saved_dtype(config, device)
    with loading.reading_model(str(base)), torch.random.fork_rng(devices=[]):
        skipped = _unquantised_modules(loading.empty_model(config, dtype, trusted))
        module, report = loading.auto_class_for(config).from_pretrained(
            base,
            quantization_config=transformers.BitsAndBytesConfig(**quantization, llm_int8_skip_modules=skipped),
            device_map={"": device},
            trust_remote_code=trusted,
            output_loading_info=True,
            **{loading.DTYPE_KEYWORD: dtype},
        )
        if report["missing_keys"]:
            raise InvalidRequestError(f"the checkpoint {base!r} lacks {min(report['missing_keys'])}")
        return (attach_adapter(module, adapter) if adapter else module).eval()


def _unquantised_modules(skeleton: Any) -> list[str] | None:
    """None leaves the choice to transformers, which skips the output head."""
    names = [name for name, _ in skeleton.named_modules() if name.rpartition(".")[2] in _VISION_MODULES]
    if any(getattr(skeleton.config.get_text_config(), name, None) for name in _MOE_FIELDS):
        names += _ROUTERS
    return [*names, "lm_head"] if names else None

"""The size that ms-swift gives an image, from its `max_pixels` and from variables such as `MAX_PIXELS`."""

import os
from collections.abc import Mapping
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.images.resizing import Resizing
from swiftlite.templates.saved_arguments import SavedArguments

# ms-swift leaves these models' images to qwen_vl_utils, and turns off their processor's own resizing.
QWEN_PATCH_SIZES = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), 14),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), 16),
}
# For these it reads no variable.
PLAIN_MODELS = ("llava", "llava_next", "llava_onevision", "idefics3", "smolvlm", "gemma3", "paligemma", "mistral3")

_QWEN_VARIABLES = ("MAX_PIXELS", "MIN_PIXELS", "IMAGE_MAX_TOKEN_NUM", "IMAGE_MIN_TOKEN_NUM", "SPATIAL_MERGE_SIZE")
_OTHER_VARIABLES = (
    *("MAX_NUM", "INPUT_SIZE", "MAX_SLICE_NUMS", "DOWNSAMPLE_MODE", "MAX_PARTITION", "HD_NUM", "NUM_CROPS"),
    *("CROP_MODE", "BASE_SIZE", "IMAGE_SIZE"),
)
_QWEN_MIN_TOKENS, _QWEN_MAX_TOKENS, _QWEN_MERGE_SIZE = 4, 16384, 2


def resizing_for(
    config: Mapping[str, Any], saved: SavedArguments | None, max_pixels: int | None, *, installed_template: bool = False
) -> Resizing:
    """`config` is the model's config.json. `max_pixels` and the environment win over what was saved."""
    if max_pixels is not None:
        checks.integer("max_pixels", max_pixels, low=0)
    if config.get("vision_config") is None:
        if max_pixels:
            raise InvalidRequestError("max_pixels is the size of images, and this model takes none")
        return Resizing()
    max_pixels = (saved.max_pixels() if saved and max_pixels is None else max_pixels) or None
    kind, trained = config.get("model_type"), saved.variables() if saved else {}
    if kind in QWEN_PATCH_SIZES:
        given = [_numbers(trained), _numbers(os.environ)]
        if saved or installed_template or max_pixels or any(given):
            return _for_qwen(QWEN_PATCH_SIZES[kind], given, max_pixels)
    elif kind not in PLAIN_MODELS:
        for name in (*_QWEN_VARIABLES, *_OTHER_VARIABLES):
            if saved and trained.get(name):
                raise saved.refusal(f"sets {name} in model_kwargs, which cannot be applied to a {kind} model")
            if os.environ.get(name):
                raise UnsupportedError(
                    f"{name} cannot be applied to a {kind} model: unset it, and its processor sets the size of images"
                )
    return Resizing(max_pixels)


def _numbers(variables: Mapping[str, str]) -> dict[str, int]:
    found = {name: text.strip() for name in _QWEN_VARIABLES if (text := variables.get(name))}
    for name, text in found.items():
        if not text.isdecimal():
            raise checks.refusal(name, "a whole number", text)
    return {name: int(text) for name, text in found.items()}


def _for_qwen(patch_size: int, given: list[dict[str, int]], max_pixels: int | None) -> Resizing:
    """Later entries of `given` win. Within one, a number of tokens wins over a number of pixels."""
    merge_size = (given[0] | given[1]).get("SPATIAL_MERGE_SIZE", _QWEN_MERGE_SIZE)
    side = patch_size * checks.integer("SPATIAL_MERGE_SIZE", merge_size, low=1)
    tokens = {"MIN": _QWEN_MIN_TOKENS, "MAX": _QWEN_MAX_TOKENS}
    for numbers in given:
        for end, earlier in tokens.items():
            pixels = numbers.get(f"{end}_PIXELS", earlier * side**2)
            tokens[end] = numbers.get(f"IMAGE_{end}_TOKEN_NUM", pixels // side**2)
    if tokens["MAX"] < max(tokens["MIN"], 1):
        raise InvalidRequestError(
            f"an image would have at least {max(tokens['MIN'], 1)} tokens and at most {tokens['MAX']}: raise "
            f"MAX_PIXELS or IMAGE_MAX_TOKEN_NUM. A token is {side**2} pixels"
        )
    return Resizing(max_pixels, side, tokens["MIN"], tokens["MAX"])

"""From what one of ms-swift's own `Template` objects has encoded to a request that gives the model the same inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.images.vision import PreparedImage, Vision
from infer_engines.requests import InferRequest

_NOT_FOR_THE_MODEL = {"input_ids", "labels", "loss_scale", "channel", "template_inputs", "_extra_kwargs"}


def request_from(
    encoded: Mapping[str, Any], vision: Vision | None, images: Sequence[PreparedImage] | None = None
) -> InferRequest:
    """`encoded` has its `template_inputs`. Without `images`, the engine gets those that the template has resized."""
    inputs = encoded["template_inputs"]
    if inputs.videos or inputs.audios:
        raise UnsupportedError("swiftlite takes no video or audio")
    if "input_ids" not in encoded:
        raise UnsupportedError("ms-swift's template gives embeddings for this prompt, and swiftlite takes only ids")
    token_ids, ours = [int(token_id) for token_id in encoded["input_ids"]], {}
    if inputs.images:
        if vision is None:
            raise UnsupportedError("the prompt has images, and this engine takes none for this model")
        images = images or vision.prepare([_bare(image) for image in inputs.images])
        try:
            ours = vision.model_inputs(torch.tensor([token_ids]), [images])
        except InvalidRequestError as error:
            raise _disagreement("number of tokens for an image") from error
    theirs = {name: value for name, value in encoded.items() if name not in _NOT_FOR_THE_MODEL}
    for name in sorted(ours.keys() | theirs.keys()):
        if not _agree(name, ours.get(name), theirs.get(name)):
            raise _disagreement(name)
    return InferRequest(token_ids=token_ids, images=images or ())


def _disagreement(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"ms-swift's template gives the model another {what} than the engine would. If a server or the model's "
        "processor resizes the images, give it the same max_pixels. Otherwise this template needs ms-swift's own engine"
    )


def _bare(image: Any) -> Any:
    """Without its EXIF data, by which the engine would turn it."""
    if isinstance(image, Image.Image) and image.mode == "RGB":
        return Image.frombytes("RGB", image.size, image.tobytes())
    return image


def _agree(name: str, ours: torch.Tensor | None, theirs: Any) -> bool:
    if theirs is None:  # the collator adds token types
        assert ours is not None
        return name.endswith("token_type_ids") or _is_default(name, ours.flatten())
    try:
        theirs = torch.as_tensor(theirs).flatten()
    except (TypeError, ValueError, RuntimeError):
        return False
    # A template may cast pixels to the model's dtype, as the model would.
    return _is_default(name, theirs) if ours is None else torch.equal(ours.flatten().to(theirs), theirs)


def _is_default(name: str, values: torch.Tensor) -> bool:
    """Whether the model assumes as much without this input."""
    if name.endswith("attention_mask"):
        return bool(values.all())
    if name == "position_ids":
        return values.tolist() == list(range(len(values)))
    return name.endswith("token_type_ids") and not values.any()

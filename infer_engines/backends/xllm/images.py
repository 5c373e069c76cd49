"""An image as xLLM takes it: a file, from which it makes the model's pixel inputs itself."""

import base64
import io
from typing import Any

import torch
from PIL import Image

from infer_engines.errors import UnsupportedError
from infer_engines.images.vision import PreparedImage

_ROUNDING = 1e-2  # of one of a colour's 256 levels, after normalising in float32 and back


def data_url(image: PreparedImage, image_processor: Any) -> str:
    """Of the image as the processor has resized it, so that xLLM's own resizing has nothing left to do."""
    _resized(image, image_processor).save(file := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _resized(image: PreparedImage, processor: Any) -> Image.Image:
    """Undoes what xLLM does after resizing: it normalises the pixels, and cuts them into patches."""
    [[_, rows, columns]] = image.inputs["image_grid_thw"].tolist()
    merge, size = processor.merge_size, processor.patch_size
    # [rows, columns, row in a merge, column in a merge, colour, frame, y, x], where all frames are alike
    patches = image.inputs["pixel_values"].reshape(rows // merge, columns // merge, merge, merge, 3, -1, size, size)
    values = patches[..., 0, :, :].permute(0, 2, 5, 1, 3, 6, 4).reshape(rows * size, columns * size, 3)
    levels = (values * torch.tensor(processor.image_std) + torch.tensor(processor.image_mean)) * 255
    pixels = levels.round().clamp(0, 255)
    if (levels - pixels).abs().max() > _ROUNDING:
        raise UnsupportedError(
            "the xllm backend cannot give the model this processor's pixel inputs: xLLM always divides an 8-bit image "
            "by 255 and normalises it. Use another backend for these images"
        )
    return Image.fromarray(pixels.byte().numpy())

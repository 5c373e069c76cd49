"""Turns any image into the RGB pixels that a viewer shows for it."""

import contextlib
import io
import threading
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from infer_engines.errors import InvalidRequestError
from infer_engines.images.sources import file_bytes, locate

MAX_PIXELS = 8192 * 8192
# Not all that Pillow knows: to open an EPS file it runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")

_loading_given = threading.Lock()  # two requests may share a PIL image whose file has not been read yet


def read_image(reference: Any) -> Image.Image:
    """A new RGB image: upright, with anything transparent on white. An animation gives its first frame."""
    try:
        if isinstance(given := locate(reference)[1], Image.Image):
            with _loading_given:
                image = _upright(given)
        else:
            image = _upright(_open(file_bytes(reference)))
        image = _in_rgb(image)
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError(f"it is corrupt, or in none of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise InvalidRequestError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # each decoder has errors of its own
        raise InvalidRequestError(f"it cannot be decoded: {error}") from error
    image.info = {}  # or whoever gets it next might turn it again
    return image


def as_it_is_now(reference: Any) -> Any:
    """Reading comes later, by when the caller may have drawn on an image, or moved to its next frame."""
    if isinstance(reference, bytearray | memoryview):
        return bytes(reference)
    if not isinstance(reference, Image.Image):
        return reference
    with _loading_given, contextlib.suppress(Exception):  # `read_image` will say what is wrong with it
        is_unread = getattr(reference, "tile", None) and not getattr(reference, "is_animated", False)
        return reference if is_unread else _upright(reference)
    return reference


class _File(io.BytesIO):
    is_strict = False

    def read(self, size: int | None = -1, /) -> bytes:
        if not (data := super().read(size)) and size and self.is_strict:
            raise OSError("image file is truncated")
        return data


def _open(data: bytes) -> Image.Image:
    Image.init()
    image = Image.open(file := _File(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    # Importing LMDeploy, among others, tells Pillow to fill in whatever a file lacks, for the whole process.
    file.is_strict = ImageFile.LOAD_TRUNCATED_IMAGES and image.format != "JPEG2000"  # that decoder reads ahead
    return image


def _upright(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:  # known from the header, before any pixel is decoded
        raise InvalidRequestError(f"it is {image.width}x{image.height}, and must have 1 to {MAX_PIXELS:,} pixels")
    return ImageOps.exif_transpose(image)


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return _in_8_bits(image).convert("RGB")
    if image.mode in ("CMYK", "LAB"):
        return _through_profile(image)
    if image.has_transparency_data:
        straight = image.convert("LA") if image.mode == "La" else image
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), straight.convert("RGBA")).convert("RGB")
    return image.convert("RGB")


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values = np.nan_to_num(np.asarray(grey, dtype=np.float32))
    ranges = {"F": (1, 255), "I": (255,)}.get(grey.mode, ())  # these two do not say what white is
    white = next((top for top in ranges if values.max() <= top), max(values.max(), 65535))
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))


def _through_profile(image: Image.Image) -> Image.Image:
    if not (profile := image.info.get("icc_profile")):
        return image.convert("RGB")
    from PIL import ImageCms

    try:
        converted = ImageCms.profileToProfile(
            image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except ImageCms.PyCMSError:  # a viewer passes over a broken profile too
        converted = None
    return converted or image.convert("RGB")

"""Reads each image of a rollout once, so that the trainer gets the very pixels that the engine saw."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from infer_engines.engine.image_pool import WORKERS
from infer_engines.errors import UnsupportedError
from infer_engines.images.references import has_images, images_of, map_images
from infer_engines.images.vision import PreparedImage, Vision
from infer_engines.protocol import Capability, InferEngine
from infer_engines.requests import InferRequest


def vision_of(engine: InferEngine) -> Vision | None:
    return getattr(engine, "vision", None) if Capability.IMAGES in engine.capabilities else None


def with_images_read(engine: InferEngine, requests: list[InferRequest]) -> list[InferRequest]:
    if Capability.IMAGES not in engine.capabilities or not any(map(has_images, requests)):
        return requests  # the engine says why it refuses them
    if (vision := vision_of(engine)) is None:
        raise UnsupportedError("a rollout with images needs engine.vision, which this wrapper does not forward")
    with ThreadPoolExecutor(WORKERS, thread_name_prefix="swiftlite-images") as pool:
        return list(pool.map(partial(map_images, convert=vision.prepare_one), requests))


def images_in(request: InferRequest) -> list[PreparedImage]:
    """Of a request that has been through `with_images_read`."""
    return images_of(request) if has_images(request) else []

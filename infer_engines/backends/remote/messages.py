"""Jobs and outputs as they travel. A job goes as a request that leaves nothing open, which the host checks anew."""

import base64
import hashlib
import io
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from infer_engines.backends.base import Aborted, Failure, GenerateJob, Job, Output, ScoreJob, Scores, Token
from infer_engines.backends.remote.transport import Message, error_from, report_of
from infer_engines.errors import EngineError, InvalidRequestError, SwiftliteError
from infer_engines.images.vision import PreparedImage

Row = Sequence[Any]  # a kind, a job's id, and what that kind has
ENDINGS = frozenset({"finished", "aborted", "failed"})  # each job gets exactly one, as its last row

_SETTINGS = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("n", "stop", "stop_token_ids", "skip_special_tokens", "top_logprobs", "num_beams", "length_penalty"),
)

_input_digests: WeakKeyDictionary[PreparedImage, str] = WeakKeyDictionary()


def job_message(job: Job, *, seeded: bool) -> Message:
    """Its images are named by their digests."""
    message = {"id": job.id, "token_ids": job.token_ids, "images": [image.digest.hex() for image in job.images]}
    message["image_inputs"] = [*map(input_digest, job.images)]
    if isinstance(job, ScoreJob):
        return message | {"score": {"start": job.start, "temperature": job.temperature}}
    assert isinstance(job, GenerateJob)
    decoding = job.decoding
    config = {name: getattr(decoding, name) for name in _SETTINGS} | {
        "max_tokens": job.max_tokens,
        "min_tokens": job.min_tokens,
        "seed": job.seed if seeded else None,
        "ignore_eos": True,  # `stop_token_ids` has those that count
        "logprobs": decoding.logprobs_mode is not None,
        "logprobs_mode": decoding.logprobs_mode,
        "_checkpoint_filters": bool(decoding.extras),
    }
    return message | {"config": config}


def input_digest(image: PreparedImage) -> str:
    """Of all that the processor has made of it. Both ends process an image, and must come to the same."""
    if image not in _input_digests:
        digest = hashlib.sha256(repr(image.token_ids).encode())
        for name, tensor in sorted((image.inputs | image.token_inputs).items()):
            digest.update(f"{name} {tensor.dtype} {[*tensor.shape]}".encode())
            digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        _input_digests[image] = digest.hexdigest()
    return _input_digests[image]


def image_text(image: PreparedImage) -> str:
    """Its own file or a PNG, so that the host sees the very pixels that we do."""
    data = image.file
    if data is None or len(data) > image.pixels.width * image.pixels.height:  # hardly compressed, or an animation
        image.pixels.save(png := io.BytesIO(), "PNG", compress_level=1)
        data = min(filter(None, [data, png.getvalue()]), key=len)
    return base64.b64encode(data).decode()


def image_bytes(text: Any) -> bytes:
    """Never a string, which the engine would take for a path or a URL."""
    try:
        return base64.b64decode(text, validate=True)
    except (ValueError, TypeError):
        raise InvalidRequestError("an image must be a file in base64") from None


def output_row(job_id: int, output: Token | Scores, weight_version: int) -> Row:
    if isinstance(output, Scores):
        return "scores", job_id, output.logprobs
    fields = output.token_id, output.logprob, output.top_logprobs, output.finish_reason, output.cached_tokens
    return "token", job_id, output.index, *fields, weight_version


def ending_row(job_id: int, ending: str | SwiftliteError) -> Row:
    return (ending, job_id) if isinstance(ending, str) else ("failed", job_id, report_of(ending))


def output_from(row: Row) -> Output:
    kind, job_id, *fields = row
    if kind == "token":
        return Token(job_id, *fields)
    if kind == "scores":
        return Scores(job_id, *fields)
    if kind == "aborted":
        return Aborted(job_id)
    # The front has seen the last token of a finished job by now, and passes this over. If not, nobody must wait on.
    return Failure(job_id, error_from(*fields) if kind == "failed" else EngineError("the server ended the request"))

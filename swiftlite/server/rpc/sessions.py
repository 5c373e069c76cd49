"""One client's jobs. Their outputs go back as they are: its own front makes the text."""

import reprlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from importlib import metadata
from typing import Any

from infer_engines import checks
from infer_engines.backends.base import Job, ScoreJob, Scores, Token
from infer_engines.backends.remote import messages
from infer_engines.backends.remote.transport import GoneError, Message
from infer_engines.engine.engine import Engine
from infer_engines.engine.output_processor import RequestState
from infer_engines.errors import InvalidRequestError, SwiftliteError
from infer_engines.images.vision import PreparedImage
from infer_engines.lora import Adapter
from infer_engines.protocol import Capability
from infer_engines.requests import MAX_SCALE, InferRequest, RequestConfig
from swiftlite.server.rpc.stream_writer import Outlet

_IMAGE_PACKAGES = ("transformers", "pillow", "torchvision")  # each has a say in how an image is decoded or resized


class Relay(RequestState):
    """Stands in for a request that has passed the input processor's checks."""

    def __init__(self, checked: RequestState, client_id: int, send: Callable[[messages.Row], None]) -> None:
        super().__init__(checked.request_id, checked.job, checked.sequences)
        self.unwanted: set[int] = set()  # samples in which the client has met a stop string
        self._client_id, self._send = client_id, send
        self._unfinished = set(range(checked.sequences))
        self.prepare = checked.prepare

    def accept(self, output: Token | Scores, weight_version: int) -> int | None:
        stopped = None
        if isinstance(output, Scores):
            assert isinstance(self.job, ScoreJob)
            self._send(messages.output_row(self._client_id, output, weight_version))
            self.tokens += len(output.logprobs)
            if self.tokens == len(self.job.token_ids) - self.job.start:
                self._unfinished.clear()
        elif output.index in self._unfinished:
            version = weight_version if output.weight_version is None else output.weight_version
            self._send(messages.output_row(self._client_id, output, version))
            stopped = output.index if output.index in self.unwanted and not output.finish_reason else None
            if output.finish_reason or stopped is not None:
                self._unfinished.remove(output.index)
        if not self._unfinished:
            self._finish("finished")
        return stopped

    def abort(self) -> None:
        self._finish("aborted")


class Session(Outlet):
    """Closing it ends its jobs."""

    def __init__(self, engine: Engine, on_close: Callable[["Session"], object]) -> None:
        super().__init__()
        self.id = secrets.token_hex(16)
        self._engine, self._on_close = engine, on_close
        self._relays: dict[int, Relay] = {}
        self.put({"session": self.id})

    def submit(self, jobs: list[Any], images: Message, adapter: Adapter | None) -> None:
        """Unless this raises, each job gets exactly one ending."""
        ids = [checks.integer("a job's id", job.get("id") if isinstance(job, Mapping) else None, low=0) for job in jobs]
        files = {name: messages.image_bytes(text) for name, text in images.items()}
        outcomes = [self._relay(job, files, adapter) for job in jobs]
        relays = {job_id: relay for job_id, relay in zip(ids, outcomes, strict=True) if isinstance(relay, Relay)}
        with self._lock:
            if self.ended:
                raise GoneError("the session has ended")
            if len(set(ids)) < len(ids) or not self._relays.keys().isdisjoint(ids):
                raise InvalidRequestError("a job's id is that of another")
            self._engine.core.loop.submit([*relays.values()])
            self._relays |= relays
            for job_id, outcome in zip(ids, outcomes, strict=True):
                if isinstance(outcome, SwiftliteError):
                    self._end(job_id, outcome)

    def cancel(self, job_id: int, index: int | None) -> None:
        with self._lock:
            if (relay := self._relays.get(job_id)) is None:
                return
        if index is None:
            self._engine.core.loop.cancel([relay])
        else:
            relay.unwanted.add(checks.integer("a sample's index", index, low=0, high=relay.sequences - 1))

    def count(self, mark: int) -> None:
        """Through the feed, so that the client has all earlier outputs by the time that it gets the numbers."""
        self.put({"mark": mark, "stats": asdict(self._engine.stats())})

    def close(self) -> None:
        with self._lock:
            self.ended = True
            self._engine.core.loop.cancel([*self._relays.values()])
        self._on_close(self)

    def _relay(self, job: Message, files: Mapping[str, bytes], adapter: Adapter | None) -> Relay | SwiftliteError:
        try:
            images = [files[name] for name in job["images"]]
            request = InferRequest(token_ids=job["token_ids"], images=images)
            if "score" in job:
                state = self._scoring(request, adapter, **job["score"])
            else:
                state = self._engine.core.input_processor.generation(request, RequestConfig(**job["config"]), adapter)
        except SwiftliteError as error:
            return error
        except (LookupError, TypeError) as error:
            return InvalidRequestError(f"the job is malformed: {reprlib.repr(error)}")
        if state.prepare:
            state.prepare = partial(self._as_the_client_has_it, state.prepare, images, job)
        relay = Relay(state, job["id"], self._put_row)
        relay.deliver = partial(self._end, job["id"])
        return relay

    def _as_the_client_has_it(self, prepare: Callable[[], Job], files: list[bytes], sent: Message) -> Job:
        """A client trains on its own pixel inputs, so the answer must not come from any others."""
        vision = self._engine.vision
        assert vision is not None
        try:
            job = prepare()
        except InvalidRequestError:  # another processor may be why the prompt does not fit its images
            _check_inputs(vision.prepare(files), sent)
            raise
        _check_inputs(job.images, sent)
        if len(job.token_ids) != len(sent["token_ids"]):
            raise InvalidRequestError("the prompt's image tokens are not those that the server's processor makes")
        return job

    def _scoring(self, request: InferRequest, adapter: Adapter | None, start: int, temperature: float) -> RequestState:
        self._engine.core.input_processor.require(Capability.SCORE, "score")
        start = checks.integer("start", start, low=1, high=len(request.token_ids or ()) - 1)
        temperature = checks.number("temperature", temperature, low=0, high=MAX_SCALE, open_low=True)
        return self._engine.core.input_processor.scoring(request, start, temperature, adapter)

    def _end(self, job_id: int, ending: str | SwiftliteError) -> None:
        with self._lock:
            self._relays.pop(job_id, None)
            self._put_row(messages.ending_row(job_id, ending))

    def _put_row(self, row: messages.Row) -> None:
        with self._lock:
            if not (self._messages and "rows" in self._messages[-1]):
                self.put({"rows": []})
            self._messages[-1]["rows"].append(row)


def endings_in(sent: list[Message]) -> int:
    return sum(row[0] in messages.ENDINGS for message in sent for row in message.get("rows", ()))


def _check_inputs(images: Sequence[PreparedImage], sent: Message) -> None:
    if [*map(messages.input_digest, images)] != sent.get("image_inputs"):
        raise InvalidRequestError(
            "the server makes other pixel inputs of an image than the client does. If the client has a processor of "
            "its own (tokenizer=), leave it out, or save it with the model that the server loads. Otherwise install "
            f"what the server has: {', '.join(map(_installed, _IMAGE_PACKAGES))}"
        )


def _installed(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"

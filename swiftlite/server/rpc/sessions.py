"""One client's jobs. Their outputs go back as they are, and the client's own engine makes the text."""

import base64
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from importlib import metadata
from operator import attrgetter
from typing import Literal

from pydantic import BaseModel

from infer_engines import checks
from infer_engines.backends.base import Job, ScoreJob, Scores, Token
from infer_engines.backends.remote import messages
from infer_engines.backends.remote.errors import ErrorInfo, GoneError
from infer_engines.backends.remote.jobs import input_digest
from infer_engines.backends.remote.messages import JobSpec, Outputs, SessionEvent
from infer_engines.engine.core import EngineCore
from infer_engines.engine.output_processor import RequestState
from infer_engines.errors import InvalidRequestError, SwiftliteError
from infer_engines.images.vision import PreparedImage
from infer_engines.lora import Adapter
from infer_engines.protocol import Capability
from infer_engines.requests import InferRequest
from swiftlite.server.admission import Admission
from swiftlite.server.rpc.streams import StreamWriter

_IMAGE_PACKAGES = ("transformers", "pillow", "torchvision")  # each has a say in how an image is decoded or resized

_token_fields = attrgetter(*(field.name for field in fields(Token)))


class RemoteRequest(RequestState):
    """Takes the place of a request that has passed the input processor's checks, and sends its outputs on."""

    def __init__(self, checked: RequestState, job_id: int, send: Callable[[Token | Scores], None]) -> None:
        super().__init__(checked.request_id, checked.job, checked.sequences)
        self.unwanted: set[int] = set()  # samples in which the client has met a stop string
        self._job_id, self._send = job_id, send  # the client's id for it
        self._unfinished = set(range(checked.sequences))
        self.prepare = checked.prepare

    def accept(self, output: Token | Scores, weight_version: int) -> int | None:
        stopped = None
        if isinstance(output, Scores):
            assert isinstance(self.job, ScoreJob)
            self._send(replace(output, job_id=self._job_id))
            self.tokens += len(output.logprobs)
            if self.tokens == len(self.job.token_ids) - self.job.start:
                self._unfinished.clear()
        elif output.index in self._unfinished:
            token = Token(*_token_fields(output))  # `replace` takes several times as long, on the engine's thread
            token.job_id = self._job_id
            token.weight_version = weight_version if output.weight_version is None else output.weight_version
            self._send(token)
            stopped = output.index if output.index in self.unwanted and not output.finish_reason else None
            if output.finish_reason or stopped is not None:
                self._unfinished.remove(output.index)
        if not self._unfinished:
            self._finish("finished")
        return stopped

    def abort(self) -> None:
        self._finish("aborted")


class Session(StreamWriter):
    """Each job holds a slot until its ending has been written. Closing the session ends its jobs."""

    def __init__(self, core: EngineCore, admission: Admission, on_close: Callable[[str], object]) -> None:
        super().__init__(lambda: on_close(self.id))
        self.id = secrets.token_hex(16)
        self._core, self._admission = core, admission
        self._requests: dict[int, RemoteRequest] = {}
        self.put(messages.SessionOpened(session=self.id))

    # Called on the event loop.

    def take_slots(self, wanted: int) -> int:
        self.slots += (taken := self._admission.take(wanted))
        return taken

    def release_slots(self, count: int) -> None:
        self._admission.release(count := min(count, self.slots))
        self.slots -= count

    def written(self, replies: list[BaseModel]) -> None:
        self.release_slots(sum(len(outputs.endings) for outputs in map(_outputs_in, replies) if outputs))

    def close(self) -> None:
        self.release_slots(self.slots)
        with self._lock:
            super().close()
            self._core.loop.cancel([*self._requests.values()])

    # Called from any thread.

    def submit(self, submit: messages.Submit, adapter: Adapter | None) -> None:
        """Unless this raises, each job gets exactly one ending."""
        try:  # never as strings, which the engine would take for paths or URLs
            files = {image.digest: base64.b64decode(image.base64, validate=True) for image in submit.images}
        except ValueError:
            raise InvalidRequestError("an image must be a file in base64") from None
        outcomes = {job.id: self._request_for(job, files, adapter) for job in submit.jobs}
        requests = {job_id: each for job_id, each in outcomes.items() if isinstance(each, RemoteRequest)}
        with self._lock:
            if self.ended:
                raise GoneError("the session has ended")
            if len(outcomes) < len(submit.jobs) or not self._requests.keys().isdisjoint(outcomes):
                raise InvalidRequestError("a job's id is that of another")
            self._core.loop.submit([*requests.values()])
            self._requests |= requests
            for job_id, outcome in outcomes.items():
                if isinstance(outcome, SwiftliteError):
                    self._end(job_id, outcome)

    def cancel(self, cancellations: Sequence[messages.Cancellation]) -> None:
        for each in cancellations:
            with self._lock:
                if (request := self._requests.get(each.job_id)) is None:
                    continue
            if each.index is None:
                self._core.loop.cancel([request])
            else:
                request.unwanted.add(checks.integer("a sample's index", each.index, low=0, high=request.sequences - 1))

    def put_stats(self) -> None:
        self.put(SessionEvent(event=self._core.stats()))

    def _request_for(
        self, job: messages.NumberedJob, files: Mapping[str, bytes], adapter: Adapter | None
    ) -> RemoteRequest | SwiftliteError:
        inputs = self._core.input_processor
        try:
            spec = JobSpec.parse(job.spec)
            if (spec.config is None) == (spec.score is None) or not files.keys() >= {*spec.images}:
                raise InvalidRequestError("a job needs either a config or a score, and a file for each image")
            images = [files[digest] for digest in spec.images]
            prompt = InferRequest(token_ids=spec.token_ids, images=images)
            if spec.score is None:
                state = inputs.generation(prompt, spec.config, adapter)
            else:
                inputs.require(Capability.SCORE, "score")
                checks.integer("start", spec.score.start, low=1, high=len(spec.token_ids) - 1)
                state = inputs.scoring(prompt, adapter=adapter, **vars(spec.score))
        except SwiftliteError as error:
            return error
        if state.prepare:
            state.prepare = partial(self._as_the_client_has_it, state.prepare, images, spec)
        request = RemoteRequest(state, job.id, self._put_output)
        request.deliver = partial(self._end, job.id)
        return request

    def _as_the_client_has_it(self, prepare: Callable[[], Job], files: list[bytes], spec: JobSpec) -> Job:
        """A client trains on its own pixel inputs, so the answer must not come from any others."""
        vision = self._core.backend.info.vision
        assert vision is not None
        try:
            job = prepare()
        except InvalidRequestError:  # another processor may be why the prompt does not fit its images
            _check_inputs(vision.prepare(files), spec)
            raise
        _check_inputs(job.images, spec)
        if len(job.token_ids) != len(spec.token_ids):
            raise InvalidRequestError("the prompt's image tokens are not those that the server's processor makes")
        return job

    def _end(self, job_id: int, outcome: Literal["finished", "aborted"] | SwiftliteError) -> None:
        ending = messages.Ending(job_id=job_id, outcome=outcome if isinstance(outcome, str) else ErrorInfo.of(outcome))
        with self._lock:
            self._requests.pop(job_id, None)
            self._unsent().endings.append(ending)

    def _put_output(self, output: Token | Scores) -> None:
        with self._lock:
            if isinstance(output, Token):
                self._unsent().tokens.append(output)
            else:
                self._unsent().scores.append(output)

    def _unsent(self) -> Outputs:
        """Outputs that follow each other share a line."""
        if (outputs := _outputs_in(self._replies[-1]) if self._replies else None) is None:
            self.put(SessionEvent(event=(outputs := Outputs(tokens=[], scores=[], endings=[]))))
        return outputs


def _outputs_in(reply: BaseModel) -> Outputs | None:
    return reply.event if isinstance(reply, SessionEvent) and isinstance(reply.event, Outputs) else None


def _check_inputs(images: Sequence[PreparedImage], spec: JobSpec) -> None:
    if [*map(input_digest, images)] != spec.image_inputs:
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

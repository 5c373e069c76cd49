"""Every operation between a client and `swift deploy`, with the types of its request and its reply."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

import pydantic
import torch
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PlainSerializer, PlainValidator, SkipValidation

from infer_engines import checks
from infer_engines.backends.base import Aborted, Failure, Output, Scores, Token
from infer_engines.backends.remote.errors import ErrorInfo
from infer_engines.errors import EngineError, InvalidRequestError
from infer_engines.models.serialization import ModelDescription
from infer_engines.protocol import EngineStats, InFlight
from infer_engines.requests import MAX_SCALE, MAX_TOP_LOGPROBS, RequestConfig
from infer_engines.weights.transfer.broadcast import Invitation, Progress
from infer_engines.weights.transfer.buckets import PAGE_BYTES
from infer_engines.weights.transfer.receiver import Choice, Offer
from infer_engines.weights.transfer.serialization import MAX_BUCKET_BYTES, dtype_name, dtype_named

FORMAT = 5  # raise it with any change that the other side's last release would refuse or misread
MAX_TIMEOUT = 86_400

T = TypeVar("T")
RequestT = TypeVar("RequestT", bound="Request | bytes")
ReplyT = TypeVar("ReplyT", bound=BaseModel)


def _dtype(given: object) -> torch.dtype:
    return given if isinstance(given, torch.dtype) else dtype_named(given)


def _config(given: Any) -> RequestConfig:
    """It checks its own fields, and so holds a client to the limits of any other caller."""
    try:
        return given if isinstance(given, RequestConfig) else RequestConfig(**given)
    except TypeError:
        raise checks.refusal("config", "an object with RequestConfig's fields", given) from None


def _from_object(kind: type) -> pydantic.BeforeValidator:
    """For a dataclass, of which a strict request would take only an instance."""
    return pydantic.BeforeValidator(pydantic.TypeAdapter(kind).validate_python)


DType = Annotated[torch.dtype, PlainValidator(_dtype), PlainSerializer(dtype_name)]
Config = Annotated[RequestConfig, PlainValidator(_config), PlainSerializer(lambda config: vars(config))]
Name = Annotated[str, Field(min_length=1)]
Items = Annotated[list[T], Field(max_length=1 << 20, fail_fast=True)]  # or each bad item would cost an error


class Request(BaseModel, strict=True):
    """From a client, which the server does not trust."""

    @classmethod
    def parse(cls, given: object) -> Self:
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, [cls.__name__, *fault["loc"]]))
            raise InvalidRequestError(f"{place}: {fault.get('ctx', {}).get('error', fault['msg'])}") from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, given: object) -> object:
        """`extra="forbid"` would make an error for each of them, however many."""
        if isinstance(given, dict) and (unknown := given.keys() - cls.model_fields.keys()):
            raise ValueError(f"there is no field {reprlib.repr(min(unknown))}")
        return given


class Reply(BaseModel, extra="forbid", ser_json_inf_nan="constants"):  # a logprob may be -inf
    """From the server. This class and `Request` are themselves the empty messages."""


# The handshake and the server's state.


class Greeting(BaseModel):
    """Every format keeps this reply and its route, so that any client can tell what it has met."""

    format: int
    version: str = "0.1.0"  # format 1 names none, and only that release has it
    instance: str = ""


def format_mismatch(client: Greeting, server: Greeting) -> str:
    return (
        f"upgrade swiftlite on the {'client' if client.format < server.format else 'server'}, "
        f"whose messages are older: the client has {client.version} with format {client.format}, "
        f"and the server {server.version} with format {server.format}"
    )


class Description(Reply):
    backend: str
    capabilities: list[str]
    lacking: dict[str, str]
    max_num_seqs: int
    max_message_bytes: int
    merge_lora: bool | None
    features: dict[str, bool | int | str]  # as `shown_to_clients` gives them
    model: ModelDescription
    prompting: dict[str, dict[str, Any]]  # how the server renders each model's chats, for the commands to do likewise


def shown_to_clients(features: Mapping[str, Any]) -> dict[str, Any]:
    """Like the served model, a draft model goes by the last part of its name, which tells nothing of the machine."""
    return {name: PurePath(value).name if name == "draft_model" else value for name, value in features.items()}


class State(Reply):
    version: int
    adapters: list[str]
    unready: ErrorInfo | None
    adapter_stamps: dict[str, int] = {}  # of those that it reads from folders


# Generation.


class Scoring(Request):
    start: int
    temperature: Annotated[float, Field(gt=0, le=MAX_SCALE)]
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0


class JobSpec(Request):
    """A job as a request that leaves nothing to a default. The server checks it anew."""

    token_ids: Annotated[list[int], Field(fail_fast=True)]
    images: Items[str] = []  # the digests of their files
    image_inputs: Items[str] = []  # those of what the client's processor has made of them
    config: Config | None = None
    score: Scoring | None = None


class NumberedJob(Request):
    id: NonNegativeInt
    spec: SkipValidation[JobSpec]  # the server parses each by itself, so that a bad one fails alone


class ImageFile(Request):
    digest: str
    base64: str


class AdapterRef(Request):
    name: Name
    upload: Name | None = None  # the key of its weights. Without one, the server knows the name


class WithAdapter(Request):
    adapter: AdapterRef | None = None


class InSession(Request):
    session: str


class Submit(InSession, WithAdapter):
    jobs: Items[NumberedJob]
    images: Items[ImageFile] = []


class Submitted(Reply):
    taken: int  # the first so many jobs. There was no room for the others


class Cancellation(Request):
    job_id: NonNegativeInt
    index: NonNegativeInt | None = None  # of one sample


class Cancel(InSession):
    jobs: Items[Cancellation]


class SessionOpened(Reply):
    session: str


class Ending(Reply):
    """Each job gets exactly one, after its last output."""

    job_id: int
    outcome: Literal["finished", "aborted"] | ErrorInfo

    def output(self) -> Output:
        if isinstance(self.outcome, ErrorInfo):
            return Failure(self.job_id, self.outcome.exception())
        if self.outcome == "aborted":
            return Aborted(self.job_id)
        # The engine has seen the job's last token by now, and passes this over. If not, nobody must wait on.
        return Failure(self.job_id, EngineError("the server ended the request"))


class Outputs(Reply, ser_json_bytes="base64", val_json_bytes="base64"):
    tokens: list[Token]
    scores: list[Scores]
    endings: list[Ending]


class SessionEvent(Reply):
    """An abort is the operator's, for all that the client has."""

    event: Outputs | EngineStats | Literal["abort"] = Field(union_mode="left_to_right")  # the default tries all three


# Weights.


class Sleep(Request):
    level: int = 1


class TensorSpec(Reply):
    shape: tuple[int, ...]
    dtype: DType
    owner: str


class TensorSpecs(Reply):
    specs: dict[str, TensorSpec]


class Fingerprints(Reply):
    fingerprints: dict[str, int]


class CheckUpdate(Request):
    names: Items[Name] | None


class BaseTensor(Request):
    name: Name
    dtype: DType
    fingerprint: int


class CheckBase(Request):
    replaced: Items[Name]
    base: BaseTensor | None


class BeginUpdate(Request):
    partial: bool = False
    in_flight: InFlight = "wait"
    version: NonNegativeInt | None = None
    frequencies: dict[Name, Items[FiniteFloat]] = {}
    adapter: Name | None = None
    has_lora: bool = False  # the first bucket is then the default adapter
    team: NonNegativeInt | None = None  # the same for the ranks that read one sharded source
    # For each bucket. A trainer that has vanished must not keep the engine paused.
    timeout: Annotated[float, Field(gt=0, le=MAX_TIMEOUT)] = 120.0


class UpdateOpened(Reply):
    update: str
    leads: bool


class Attach(Request):
    update: str
    offer: Annotated[Offer, _from_object(Offer)]

    @pydantic.field_validator("offer")
    @classmethod
    def _check_size(cls, offer: Offer) -> Offer:
        if checks.integer("slot_bytes", offer.slot_bytes, PAGE_BYTES, MAX_BUCKET_BYTES) % PAGE_BYTES:
            raise checks.refusal("slot_bytes", f"a multiple of {PAGE_BYTES}", offer.slot_bytes)
        return offer


class Attached(Reply):
    choice: Choice


class Join(Request):
    invitation: Annotated[Invitation, _from_object(Invitation)]

    @pydantic.field_validator("invitation")
    @classmethod
    def _check_place(cls, invitation: Invitation) -> Invitation:
        checks.number("timeout", invitation.timeout, low=0, high=MAX_TIMEOUT, open_low=True)
        if (invitation.rank, invitation.size) != (1, 2):
            raise ValueError("a server joins as rank 1 of 2")
        return invitation


class Exchange(Request):
    group: str
    entries: dict[Name, Annotated[str, Field(pattern="^([0-9a-f]{2})*$")]]


class Exchanged(Reply):
    progress: Progress


class Commit(Request):
    update: str
    repeated: Items[Name] = []  # names tied to a tensor that was sent under another
    base: dict[Name, int] = {}  # with `has_lora`, the fingerprints of the weights, whether they were sent or not


class UpdateResult(Reply):
    version: int
    bytes: int


@dataclass(frozen=True)
class Operation(Generic[RequestT, ReplyT]):
    """A POST to `path`. Those under `admin/` change the engine or read its weights, and need the admin key."""

    path: str
    request: type[RequestT]
    reply: type[ReplyT]


GREET = Operation("engine/describe", Request, Greeting)
DESCRIBE = Operation("engine/model", Request, Description)
STATE = Operation("engine/state", Request, State)
SESSION = Operation("engine/session", Request, SessionOpened)  # then any number of `SessionEvent`
SUBMIT = Operation("engine/submit", Submit, Submitted)
CANCEL = Operation("engine/cancel", Cancel, Reply)
STATS = Operation("engine/stats", InSession, Reply)  # answered in the session, after all earlier outputs
ABORT = Operation("admin/abort", Request, Reply)
SLEEP = Operation("admin/sleep", Sleep, Reply)
WAKE_UP = Operation("admin/wake_up", Request, Reply)
FLUSH_CACHE = Operation("admin/flush_cache", Request, Reply)
UPLOAD = Operation("admin/upload", bytes, Reply)
LAYOUT = Operation("admin/layout", Request, TensorSpecs)
FINGERPRINTS = Operation("admin/fingerprints", WithAdapter, Fingerprints)
BASE_FINGERPRINTS = Operation("admin/base_fingerprints", Request, Fingerprints)
CHECK_ADAPTER = Operation("admin/check_adapter", bytes, Reply)
CHECK_UPDATE = Operation("admin/check_update", CheckUpdate, Reply)
CHECK_BASE = Operation("admin/check_base", CheckBase, Reply)
# Then the leader gets a `Reply` once the server is ready for buckets, and every rank an `UpdateResult`.
UPDATE = Operation("admin/update", BeginUpdate, UpdateOpened)
ATTACH = Operation("admin/attach", Attach, Attached)
JOIN = Operation("admin/join", Join, Reply)  # the server leaves the group when this stream ends
EXCHANGE = Operation("admin/exchange", Exchange, Exchanged)
COMMIT = Operation("admin/commit", Commit, Reply)


def bucket_of(update: str) -> Operation[bytes, Reply]:
    return Operation(f"admin/bucket/{update}", bytes, Reply)

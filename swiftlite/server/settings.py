"""What the operator decides: keys and limits."""

from dataclasses import dataclass, field

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from swiftlite.server.images import ImagePolicy
from swiftlite.server.origins import HostPolicy


@dataclass(frozen=True, kw_only=True)
class Settings:
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)  # without one, nothing can control the engine
    max_requests: int = 1024  # running and waiting together
    max_body_bytes: int = 32 * 2**20
    shutdown_timeout: float = 25.0  # within the 30 s that Kubernetes gives a pod
    images: ImagePolicy = field(default_factory=ImagePolicy)
    hosts: HostPolicy = field(default_factory=HostPolicy)

    def __post_init__(self) -> None:
        for name, key in (("api_key", self.api_key), ("admin_key", self.admin_key)):
            if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
                raise InvalidRequestError(f"{name} must be printable ASCII with no spaces, and not empty")
        if self.admin_key is not None and self.admin_key == self.api_key:
            raise InvalidRequestError("admin_key must differ from api_key, or any client could replace the weights")
        checks.integer("max_requests", self.max_requests, low=1)
        checks.integer("max_body_bytes", self.max_body_bytes, low=1)
        checks.number("shutdown_timeout", self.shutdown_timeout, low=0, high=86_400)

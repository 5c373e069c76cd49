"""`swift deploy`: serve a model over OpenAI's HTTP API."""

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.requests import RequestConfig
from swiftlite.cli.checkpoints import Checkpoint, find_checkpoints
from swiftlite.cli.engines import EngineLoader
from swiftlite.cli.flags import DecodingFlags, ModelFlags
from swiftlite.cli.output import own_stdout, say
from swiftlite.cli.parsing import flag, parse
from swiftlite.server.images import ImagePolicy
from swiftlite.server.origins import HostPolicy, is_loopback
from swiftlite.server.settings import Settings

if TYPE_CHECKING:
    from infer_engines.engine.engine import Engine
    from swiftlite.server.service import Service

_SERVE_EXTRA = ("fastapi", "prometheus_client", "uvicorn")


@dataclass(frozen=True, kw_only=True)
class DeployFlags(DecodingFlags, ModelFlags):
    """Serve a model over OpenAI's HTTP API. The sampling flags are for requests that leave them out."""

    adapters: tuple[str, ...] = flag("LoRA checkpoints to serve beside their base, each as PATH or NAME=PATH.", ())
    served_model_name: str | None = flag("The model's name in requests. Default: the last part of --model.")
    host: str = flag("The address to listen on (default: 127.0.0.1).", "127.0.0.1")
    port: int = flag("Default: 8000. 0 takes a free one.", 8000)
    allowed_hosts: tuple[str, ...] = flag("More names of the server, such as a proxy's, as HOST or HOST:PORT.", ())
    api_key: str | None = flag("The key that clients must send. Default: $SWIFTLITE_API_KEY.")
    admin_key: str | None = flag("Turns on weight updates, sleep and abort. Default: $SWIFTLITE_ADMIN_KEY.")
    max_requests: int = flag("The most that run or wait. More get 429 (default: 1024).", Settings.max_requests)
    max_body_bytes: int = flag("The largest request (default: 32 MiB).", Settings.max_body_bytes)
    shutdown_timeout: float = flag("Seconds to finish in after SIGTERM (default: 25).", Settings.shutdown_timeout)
    allowed_media_domains: tuple[str, ...] = flag("Hosts that image URLs may name, each as HOST or HOST:PORT.", ())
    allowed_local_media_path: Path | None = flag("The folder that image paths may name.")

    def settings(self) -> Settings:
        return Settings(
            api_key=os.environ.get("SWIFTLITE_API_KEY") if self.api_key is None else self.api_key,
            admin_key=os.environ.get("SWIFTLITE_ADMIN_KEY") if self.admin_key is None else self.admin_key,
            max_requests=self.max_requests,
            max_body_bytes=self.max_body_bytes,
            shutdown_timeout=self.shutdown_timeout,
            images=ImagePolicy(self.allowed_media_domains, self.allowed_local_media_path),
            hosts=HostPolicy(self.host, self.allowed_hosts),
        )


def run(arguments: Sequence[str]) -> int:
    flags = parse(DeployFlags, "deploy", arguments)
    settings, defaults, options = flags.settings(), flags.config(), flags.engine_options()
    if not all(map(importlib.util.find_spec, _SERVE_EXTRA)):
        raise UnsupportedError("swift deploy needs FastAPI and uvicorn: pip install 'swiftlite[serve]'")

    from swiftlite.server.running import Server, listen, url_of

    with listen(flags.host, flags.port) as listener, own_stdout() as stdout:
        if settings.api_key is None and not is_loopback(listener.getsockname()[0]):
            say(f"There is no --api_key, so anyone who can reach {flags.host} may use the model.")
        checkpoints = _named_checkpoints(flags, takes_updates=settings.admin_key is not None)
        with EngineLoader(options, list(checkpoints.values())) as loader:
            checkpoints = _runnable(loader, checkpoints, flags.served_model_name)
            service = _service(loader, checkpoints, settings, defaults)
            ready = f"Serving {', '.join(checkpoints)} at {url_of(listener)}"
            Server(service, on_start=lambda: print(ready, file=stdout)).run([listener])
    return 0


def _runnable(
    loader: EngineLoader, checkpoints: dict[str, Checkpoint], served_name: str | None
) -> dict[str, Checkpoint]:
    """An adapter that cannot run beside its base is served alone, as one that `--merge_lora` has merged."""
    (base_name, _), *adapters = checkpoints.items()
    for name, checkpoint in adapters:
        if (own := loader.runnable(checkpoint)).merges:
            if len(adapters) > 1:
                raise InvalidRequestError(f"{checkpoint.name} cannot run beside other adapters: give it its own server")
            return {name if served_name is None else base_name: own}
    return checkpoints


def _service(
    loader: EngineLoader, checkpoints: dict[str, Checkpoint], settings: Settings, defaults: RequestConfig
) -> "Service":
    """Adapters decide the engine, since they may bring a tokenizer. Each model answers once before any client asks."""
    from swiftlite.server.models import Model, Models
    from swiftlite.server.service import Service

    (base_name, base), *adapters = checkpoints.items()
    runners = {name: loader.runner(checkpoint, defaults) for name, checkpoint in adapters}
    engine, *others = [each.engine for each in runners.values()] or [loader.runner(base, defaults).engine]
    if any(other is not engine for other in others):
        raise InvalidRequestError("the adapters differ in tokenizer, dtype or size of images: give each its own server")
    models = [
        Model(base_name, base.prompting.with_tokenizer(engine.tokenizer)),
        *(Model(name, each.prompting.with_tokenizer(engine.tokenizer), each.adapter) for name, each in runners.items()),
    ]
    for model in models:
        engine.infer([{"token_ids": [0]}], RequestConfig(max_tokens=1), adapter_request=model.adapter, use_tqdm=False)
    served = cast("Engine", engine)  # as `load_engine` made it: the server also uses its core
    return Service(served, Models(served, *models), settings, defaults)


def _named_checkpoints(flags: DeployFlags, *, takes_updates: bool) -> dict[str, Checkpoint]:
    """The engine's own weights come first, and then each adapter that is not merged into them."""
    if len(flags.model) > 1:
        raise InvalidRequestError("swift deploy serves one --model, with any number of --adapters")
    named = [_name_and_path(adapter) for adapter in flags.adapters]
    found = find_checkpoints(
        replace(flags, adapters=tuple(path for _, path in named)), merge_needs_adapter=not takes_updates
    )
    names = [name or checkpoint.short_name for (name, _), checkpoint in zip(named or [("", "")], found, strict=True)]
    first = found[0]
    if first.merges and len(found) > 1:
        raise InvalidRequestError("only one adapter can be merged into the weights, or run on a quantised base")
    if len({checkpoint.base.folder.resolve() for checkpoint in found}) > 1:
        raise InvalidRequestError("the adapters name different base models: choose one with --model")
    if first.adapter and not first.merges:
        [base] = find_checkpoints(replace(flags, model=(first.base.name,), adapters=()))
        names, found = [base.short_name, *names], [base, *(replace(each, base=base.base) for each in found)]
    if flags.served_model_name is not None:
        names[0] = checks.label("--served_model_name", flags.served_model_name)
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InvalidRequestError(f"two models would be called {repeated[0]!r}: use --adapters NAME=PATH")
    return dict(zip(names, found, strict=True))


def _name_and_path(adapter: str) -> tuple[str, str]:
    name, _, path = adapter.partition("=")
    return (name, path) if path and not os.path.isdir(adapter) else ("", adapter)  # noqa: PTH112, as in flags.py

"""`swift app`: chat with a model in a browser."""

import contextlib
import importlib.util
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from infer_engines import checks
from infer_engines.errors import BackendUnavailableError, InvalidRequestError, UnsupportedError
from infer_engines.logs import logger
from infer_engines.protocol import Capability
from swiftlite.app.models import ChatModel, EngineModel
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.cli.checkpoints import find_checkpoints
from swiftlite.cli.engines import EngineLoader
from swiftlite.cli.flags import ModelFlags, SamplingFlags
from swiftlite.cli.output import say
from swiftlite.cli.parsing import flag, parse
from swiftlite.server.origins import HostPolicy, is_loopback


@dataclass(frozen=True, kw_only=True)
class AppFlags(SamplingFlags, ModelFlags):
    """Chat with a model in a browser. The sampling flags and --system are where the page's controls start."""

    server_name: str = flag("The address to listen on (default: 127.0.0.1).", "127.0.0.1")
    server_port: int = flag("Default: 7860. 0 takes any free port.", 7860)
    allowed_hosts: tuple[str, ...] = flag("More names of the page, such as a proxy's, as HOST or HOST:PORT.", ())
    base_url: str | None = flag("Chat with the model of `swift deploy`, or of any OpenAI-compatible server.")
    api_key: str | None = flag("That server's key.")
    studio_title: str | None = flag("The page's title. Default: the model's name.")
    lang: str = flag("en or zh.", "en")
    is_multimodal: bool | None = flag("Offer image upload. Default: if the model is known to take images.")
    stream: bool = flag("Show answers as they come (default: true).", True)
    seed: int | None = flag("Makes every tab sample alike. Default: random.")  # type: ignore[assignment]
    share: bool = flag("Always false: there is no public link.", False)


def run(arguments: Sequence[str]) -> int:
    given = parse(AppFlags, "app", arguments)
    flags = _checked(given)
    hosts = HostPolicy(flags.server_name, flags.allowed_hosts)
    if importlib.util.find_spec("gradio") is None:
        raise BackendUnavailableError("swift app needs gradio: pip install 'swiftlite[app]'")
    with _listen(flags) as listener, open_model(given) as (model, takes_images), private_gradio() as uploads:
        from swiftlite.app.page import Page, PageOptions
        from swiftlite.app.server import Server

        page = Page(model, PageOptions(flags.studio_title or model.name, takes_images, flags.lang), uploads)
        server = Server(page, uploads, hosts)
        host, port = listener.getsockname()[:2]
        say(f"Chat at http://{f'[{host}]' if ':' in host else host}:{port}. Ctrl-C ends it.")
        server.run([listener])
    return 0


@contextlib.contextmanager
def open_model(given: AppFlags) -> Iterator[tuple[ChatModel, bool]]:
    """And whether the page offers to upload images."""
    flags = _checked(given)
    config, options = flags.config(), flags.engine_options()
    if given.base_url and given.backend != "remote" and (model := _openai_model(given, options)):
        yield model, bool(flags.is_multimodal)
        return
    [checkpoint] = find_checkpoints(flags)
    is_remote = flags.backend == "remote"
    with contextlib.ExitStack() as loaders:

        def connect() -> tuple[BatchRunner, str]:
            with contextlib.ExitStack() as unless_it_works:
                runner = unless_it_works.enter_context(EngineLoader(options, [checkpoint])).runner(checkpoint, config)
                runner.check()
                name = (checkpoint.served_adapter or runner.engine.model_name) if is_remote else checkpoint.short_name
                if given.base_url and given.model not in ((), (name,)):
                    raise InvalidRequestError(
                        f"{given.base_url} serves {name}, not {given.model[0]}: an adapter goes in --adapters"
                    )
                loaders.enter_context(unless_it_works.pop_all())
            return runner, name

        runner, name = connect()
        takes_images = Capability.IMAGES in runner.engine.capabilities
        if flags.is_multimodal and not takes_images:
            raise UnsupportedError(f"--is_multimodal is true, and {name} takes no images on this backend")
        model = EngineModel(runner, name, streams=flags.stream, reconnect=connect if is_remote else None)
        yield model, takes_images and flags.is_multimodal is not False


def _openai_model(flags: AppFlags, options: dict[str, Any]) -> ChatModel | None:
    """None for `swift deploy`, which the remote backend reaches with every flag."""
    from swiftlite.app.openai_model import OpenAIModel, OpenAIServer

    server = OpenAIServer(str(flags.base_url), options.get("api_key") or options.get("admin_key"))
    if server.is_swift_deploy:
        return None
    plain = AppFlags()
    for name in ModelFlags.__dataclass_fields__.keys() - {"model", "system", "infer_backend"}:
        if (value := getattr(flags, name)) != getattr(plain, name):
            spelt = min(value) if name == "backend_options" else name
            raise UnsupportedError(f"--{spelt} needs swift deploy, and {server.url} is another server")
    system = flags.prompting().get("system", "")
    return OpenAIModel(server, next(iter(flags.model), None), flags.config(), system, streams=flags.stream)


def _checked(flags: AppFlags) -> AppFlags:
    """With `--base_url` spelt as the remote backend."""
    checks.integer("--server_port", flags.server_port, low=0, high=65535)
    checks.one_of("--lang", flags.lang, ("en", "zh"))
    if flags.share:
        raise UnsupportedError("--share would open the model to anyone: forward the port with `ssh -L` instead")
    if unshown := flags.sampling().keys() & {"n", "logprobs", "top_logprobs", "split_reasoning"}:
        raise InvalidRequestError(f"--{min(unshown)} does not go with swift app, which shows the text of one answer")
    if len(flags.model) > 1 or len(flags.adapters) > 1:
        raise InvalidRequestError("swift app runs one model and one adapter")
    if flags.base_url:
        if flags.infer_backend not in (AppFlags.infer_backend, "remote"):
            raise InvalidRequestError(f"--base_url is a server, so it takes no --infer_backend {flags.infer_backend}")
        flags = replace(flags, infer_backend="remote", model=(flags.base_url,))
    if flags.api_key is None:
        return flags
    if flags.backend != "remote":
        raise InvalidRequestError("--api_key is the key of the server at --base_url: the page itself has no login")
    return replace(flags, backend_options={**flags.backend_options, "remote_api_key": flags.api_key})


def _listen(flags: AppFlags) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once."""
    host = flags.server_name.strip("[]")
    try:
        family, *_, address = socket.getaddrinfo(host, flags.server_port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InvalidRequestError(
            f"cannot listen on {host}:{flags.server_port} ({error}): change --server_name or --server_port"
        ) from None
    if not is_loopback(listener.getsockname()[0]):
        logger.warning(f"The page has no login, and anyone who can reach {host} can use the model.")
    return listener


@contextlib.contextmanager
def private_gradio() -> Iterator[Path]:
    """Enter it before Gradio is imported. It gives the folder of uploads, which goes when the block ends."""
    before = _take_gradio_settings()
    with tempfile.TemporaryDirectory(prefix="swiftlite-app-", ignore_cleanup_errors=True) as name:
        uploads = Path(name).resolve()
        os.environ.update(GRADIO_TEMP_DIR=str(uploads), GRADIO_ANALYTICS_ENABLED="False")
        try:
            yield uploads
        finally:
            _take_gradio_settings()
            os.environ.update(before)


def _take_gradio_settings() -> dict[str, str]:
    """They can turn on reporting, further servers, an editor of the code, and folders for clients to read."""
    return {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("GRADIO_")}

"""Servers on a thread, where a test can also look at their engine. The tokenizer is small, so clients load fast."""

import contextlib
import json
import urllib.error
import urllib.request

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import PreTrainedTokenizerFast

from swiftlite import load_engine
from tests.backends.remote.proxy import Proxy
from tests.backends.remote.target import ADMIN_KEY
from tests.support import models
from tests.support.engines import PATIENCE
from tests.support.servers import served

# The options of a client that sends its weights in each way, by `Sender.used`'s name for it.
TRANSPORTS = {
    "shared_memory": {},
    "broadcast": {"shared_memory": False, "transport": "gloo"},
    "messages": {"shared_memory": False},
}


def word_tokenizer():
    """One word for each id of `models.small`."""
    tokenizer = Tokenizer(WordLevel({f"w{n}": n for n in range(1024)}, unk_token="w0"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    template = "w1 {{ messages[0].content }}"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w2", chat_template=template)


def before_each_step(server, action):
    backend = server.service.engine.core.backend
    step = backend.step
    backend.step = lambda: (action(), step())[1]


@pytest.fixture(scope="package")
def old():
    return models.small()


@pytest.fixture(scope="package")
def new():
    return models.small(seed=1)


@pytest.fixture
def exits():
    with contextlib.ExitStack() as exits:
        yield exits


@pytest.fixture
def serve(exits, old):
    def serve(model=old, *adapters, tokenizer=None, dtype="auto", **settings):
        options = {"share_weights": False, "kv_cache_bytes": 16 << 20, "kernels": False, "pack_weights": False}
        engine = load_engine(model, tokenizer=tokenizer or word_tokenizer(), dtype=dtype, device="cpu", **options)
        exits.enter_context(engine)
        return exits.enter_context(served(engine, *adapters, **{"admin_key": ADMIN_KEY} | settings))

    return serve


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def connect(exits):
    return lambda to, **options: exits.enter_context(
        load_engine(to.url, "remote", **{"admin_key": ADMIN_KEY} | options)
    )


@pytest.fixture
def proxy(exits, server):
    return exits.enter_context(contextlib.closing(Proxy(server.url)))


@pytest.fixture
def post():
    """The status, and the first line of the answer."""

    def post(server, path, body=b"", key=ADMIN_KEY):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(server.url + path, data, {"Authorization": f"Bearer {key}"})
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.loads(response.readline())

    return post

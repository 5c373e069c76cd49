"""What a hub dataset's rows can reach. The hub and the resolver are stand-ins, and every server is on loopback."""

import base64
import contextlib
import http.server
import socket
import tarfile
import threading
import zipfile
from pathlib import Path

import datasets
import pytest
from huggingface_hub import constants

from infer_engines.images import access
from infer_engines.images.access import AllowedMedia, is_public
from infer_engines.images.sources import file_bytes
from swiftlite import InvalidRequestError, RequestConfig, evaluate
from swiftlite.data.dataset import Dataset
from swiftlite.data.reading import Reading
from tests.support import vision
from tests.support.files import write

PNG = vision.encoded(vision.picture(0))
PUBLIC = "127.0.0.2"  # which the tests of downloads take for a public address


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Publishes rows as `owner/name`, with one of text so that the dataset opens."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")

    def hub(*images, feature=None):
        table = datasets.Dataset.from_list([{"query": "Q", "answer": "A", "image": cell} for cell in (*images, None)])
        table = table.cast_column("image", feature) if feature else table
        monkeypatch.setattr(datasets, "load_dataset", lambda *names: datasets.DatasetDict(test=table))

    return hub


def outcomes(hosts=(), folder=None):
    """For each image, True if it was read, or else why not."""
    *examples, _ = Dataset.open(["owner/name"], reading=Reading(allowed=AllowedMedia(hosts, folder)))
    found = []
    for example in examples:
        try:
            found.append(example.problem or file_bytes(*example.images.listed) == PNG)
        except InvalidRequestError as error:
            found.append(str(error))
    return found


def saved(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write(Path(path).absolute(), PNG)


@pytest.mark.parametrize("feature", [None, datasets.Image()], ids=["text", "image column"])
def test_files(hub, feature, monkeypatch):
    snapshot = Path("hub/datasets--owner--name/snapshots/commit").absolute()
    own, mine = Path(saved(snapshot / "a.png")), saved("mine/a.png")
    own.unlink()
    own.symlink_to(saved("hub/datasets--owner--name/blobs/digest"))
    with tarfile.open(snapshot / "more.tar", "w") as archive:
        archive.add(mine, "b.png")
    config = datasets.DownloadConfig(cache_dir=datasets.config.DOWNLOADED_DATASETS_PATH)
    unpacked = Path(datasets.DownloadManager(download_config=config).extract(str(snapshot / "more.tar")))
    monkeypatch.setenv("ROOT_IMAGE_DIR", "mine")
    others = [saved("hub/datasets--owner--other/snapshots/commit/a.png"), saved(unpacked.with_name("other") / "a.png")]
    in_mine = [mine, "a.png", Path(mine).as_uri(), f"{snapshot}/../../../../mine/a.png"]
    hub(str(own), str(unpacked / "b.png"), *in_mine, *others, "/gone.png", feature=feature)

    def refused(found):
        return ["--allowed_local_media_path" in str(outcome) or (outcome is not True and outcome) for outcome in found]

    assert refused(outcomes()) == [False] * 2 + [True] * 7
    assert refused(outcomes(folder=Path("mine"))) == [False] * 6 + [True] * 3


def test_images_in_messages_and_inline(hub, monkeypatch):
    hub(base64.b64encode(PNG).decode())
    assert outcomes() == [True]
    part = {"type": "image", "path": saved("a.png")}
    for row in ({"query": "<img>a.png</img>"}, {"messages": [{"role": "user", "content": [part]}]}):
        monkeypatch.setattr(datasets, "load_dataset", lambda *names, row=row: datasets.Dataset.from_list([row]))
        with pytest.raises(InvalidRequestError, match="--allowed_local_media_path"):
            Dataset.open(["owner/name"])


class Pictures(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, redirects, target = self.path.partition("/to/")
        self.send_response(302 if redirects else 200)
        self.send_header("Location", target)
        self.end_headers()
        self.wfile.write(PNG)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hosts(monkeypatch):
    """A public server and a private one, on one port. A name resolves to each of its addresses in turn."""
    monkeypatch.setattr(access, "is_public", PUBLIC.__eq__)
    monkeypatch.setenv("no_proxy", "*")
    names = {"public.test": [PUBLIC], "private.test": ["127.0.0.1"], "fickle.test": [PUBLIC, "127.0.0.1"]}
    names |= {address: [address] for address in (PUBLIC, "127.0.0.1")}

    def resolve(host, port, *arguments, **options):
        address = names[host].pop(0) if len(names[host]) > 1 else names[host][0]
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port))]

    with contextlib.ExitStack() as stack:
        servers, port = [], 0
        for address in ("127.0.0.1", PUBLIC):
            server = http.server.HTTPServer((address, port), Pictures, bind_and_activate=False)
            stack.enter_context(server).socket.bind((address, port))  # with no lookup of its name
            server.server_activate()
            server.asked, port = [], server.socket.getsockname()[1]
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            servers.append(server)
        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        yield port, servers[0]


def test_urls(hub, hosts):
    port, private = hosts
    public, hidden = f"http://public.test:{port}", f"http://private.test:{port}/a.png"
    hub(f"{public}/a.png", f"http://fickle.test:{port}/a.png", hidden, f"{public}/to/{hidden}", f"https{hidden[4:]}")
    found = outcomes()
    assert (found[:2], private.asked) == ([True, True], [])
    assert all(f"--allowed_media_domains private.test:{port}" in outcome for outcome in found[2:])
    hub(hidden, f"{public}/to/{hidden}", f"{hidden}/to/http://127.0.0.1:{port}/a.png")
    *allowed, other = outcomes(hosts=(f"private.test:{port}",))
    assert (allowed, "not public" in other) == ([True, True], True)


def test_users_proxy_may_be_private(hub, hosts, monkeypatch):
    port, proxy = hosts
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{port}")
    hub("http://public.test/a.png", "http://private.test/a.png")
    allowed, other = outcomes()
    assert (allowed, "not public" in other, proxy.asked) == (True, True, ["http://public.test/a.png"])


def test_engine_fetches_under_the_same_guard(hub, hosts, load, tmp_path):
    port, private = hosts
    engine = load(vision.save_vlm(tmp_path / "vlm", "llava"))
    hub(f"http://private.test:{port}/a.png", saved("mine/a.png"))
    job = (engine, "owner/name", "acc", RequestConfig(max_tokens=1))
    assert (evaluate(*job).failed, private.asked) == (2, [])
    assert evaluate(*job, allowed_media_domains=[f"private.test:{port}"], allowed_local_media_path="mine").failed == 0


def test_which_addresses_are_public():
    private = """127.0.0.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 224.0.0.1 255.255.255.255
        :: ::1 fe80::1%1 fc00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::1"""
    assert not [address for address in private.split() if is_public(address)]
    assert all(map(is_public, ["11.0.0.1", "2600::1", "::ffff:11.0.0.1", "64:ff9b::b00:1"]))


def test_zipped_images(hub):
    own, mine = Path("hub/datasets--owner--name/snapshots/commit/test.zip").absolute(), Path("mine/test.zip").absolute()
    for path in (own, mine):
        path.parent.mkdir(parents=True)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("in/a.png", PNG)
    hub(f"zip://in/a.png::{own}", f"zip://b.png::{own}", f"zip://in/a.png::{mine}", feature=datasets.Image())
    read, missing, refused = outcomes()
    assert (read, "cannot read the image 'b.png'" in missing, "--allowed_local_media_path" in refused) == (True,) * 3
    assert outcomes(folder=mine.parent)[2] is True
    [example] = Dataset.of_rows([{"query": "Q", "image": f"zip://in/a.png::{mine}"}])
    assert example.images.listed == [PNG]

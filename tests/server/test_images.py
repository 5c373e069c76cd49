"""Images from clients: inline always, and files and URLs only where the operator allows them."""

import base64
import contextlib
import http.server
import threading

import pytest

from swiftlite import InferRequest, InvalidRequestError, RequestConfig, load_engine
from swiftlite.server.images import ImagePolicy
from tests.support.servers import CHAT, refusal, served
from tests.support.vision import chat, encoded, picture, save_vlm

PNG = encoded(picture())


class Pictures(http.server.BaseHTTPRequestHandler):
    """Serves one picture, and at /to/URL a redirect."""

    def do_GET(self):
        self.server.asked.append(self.path)
        target = self.path.partition("/to/")[2]
        self.send_response(302 if target else 200)
        self.send_header("Location", target)
        self.end_headers()
        self.wfile.write(PNG)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def picture_host():
    with http.server.HTTPServer(("127.0.0.1", 0), Pictures) as host:
        host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with load_engine(save_vlm(tmp_path_factory.mktemp("vlm"), "llava"), device="cpu", dtype="float32") as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with served(engine) as server:
        yield server


@pytest.fixture(scope="module")
def check_seen(engine):
    [response] = engine.infer([InferRequest(chat([picture(), "What?"]))], RequestConfig(max_tokens=3, logprobs=True))

    def check_seen(answer):
        reply = answer.json()
        assert reply.get("prompt_token_ids") == response.prompt_token_ids, reply
        logprobs = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
        assert logprobs == pytest.approx(response.choices[0].token_logprobs, abs=1e-4)

    return check_seen


def ask(server, image, **fields):
    part = image if isinstance(image, dict) else {"type": "image_url", "image_url": {"url": str(image)}}
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
    return server.post(
        CHAT, {"messages": messages, "max_tokens": 3, "logprobs": True, "return_token_ids": True} | fields
    )


def data_uri(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def assert_refused(response, cause):
    assert refusal(response) == (400, "invalid_value")
    assert cause in response.text


def test_data_uri_is_seen(server, check_seen):
    check_seen(ask(server, data_uri(PNG)))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("image", [data_uri(PNG[:60]), data_uri(b"text"), "data:image/png;base64,!"])
def test_bad_image_is_a_400_before_any_stream(server, image, stream):
    assert_refused(ask(server, image, stream=stream), "image")
    assert server.is_idle()


def test_no_spelling_of_a_file_or_url_is_read_by_default(server, tmp_path):
    (file := tmp_path / "a.png").write_bytes(PNG)
    with picture_host() as host:
        for place in (str(file), file.as_uri(), f"http://{host.name}/a.png"):
            for key in ("image", "image_url", "image_pil", "url", "path"):
                for value in (place, {"url": place}, {"path": place}, {"bytes": place}):
                    assert_refused(ask(server, {"type": "image", key: value}), "send a data URI")
        assert refusal(ask(server, {"type": "image"}, images=[str(file)])) == (400, "unknown_parameter")
    assert host.asked == []


def test_files_are_read_only_under_the_allowed_folder(engine, check_seen, tmp_path):
    (folder := tmp_path / "open").mkdir()
    for file in (folder / "a.png", outside := tmp_path / "open.png"):
        file.write_bytes(PNG)
    (folder / "link.png").symlink_to(outside)
    with served(engine, images=ImagePolicy(folder=folder)) as server:
        for allowed in ("a.png", folder / "a.png", (folder / "a.png").as_uri()):
            check_seen(ask(server, allowed))
        for other in (outside, "../open.png", "link.png", tmp_path / "absent.png"):
            assert_refused(ask(server, other), "not under --allowed_local_media_path")
        assert_refused(ask(server, "absent.png"), "no such file")
        assert_refused(ask(server, "a\0.png"), "not a valid path")


def test_urls_and_redirects_are_followed_only_to_allowed_hosts(engine, check_seen):
    with picture_host() as ours, picture_host() as other, served(engine, images=ImagePolicy((ours.name,))) as server:
        check_seen(ask(server, f"http://{ours.name}/a.png"))
        check_seen(ask(server, f"http://{ours.name}/to/http://{ours.name}/a.png"))
        for url in ("http://{other}/a.png", "http://{ours}/to/http://{other}/a.png", "http://{ours}@{other}/a.png"):
            assert_refused(ask(server, url.format(ours=ours.name, other=other.name)), "--allowed_media_domains")
    assert other.asked == []


def test_policy_that_could_never_match_is_refused(tmp_path):
    with pytest.raises(InvalidRequestError, match="HOST or HOST:PORT"):
        ImagePolicy(("https://images.example",))
    with pytest.raises(InvalidRequestError, match="no folder"):
        ImagePolicy(folder=tmp_path / "absent")


def test_image_has_its_ids_in_the_prompts_logprobs_and_when_tokenized(server, engine):
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_uri(PNG)}}]}]
    reply = ask(server, data_uri(PNG), messages=messages, prompt_logprobs=0).json()
    [expected] = engine.score([InferRequest(messages)])
    assert [int(*position) for position in reply["prompt_logprobs"][1:]] == reply["prompt_token_ids"][1:]
    logprobs = [entry["logprob"] for position in reply["prompt_logprobs"][1:] for entry in position.values()]
    assert logprobs == pytest.approx(expected, abs=1e-4)
    assert server.post("/tokenize", {"messages": messages}).json()["tokens"] == reply["prompt_token_ids"]

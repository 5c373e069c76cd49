"""What a client other than the page can make the server do. Each file and address here is the test's own."""

import contextlib
import json
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from tests.backends.remote.proxy import Proxy


@pytest.fixture
def site(engine, serve):
    return serve(engine, takes_images=True, max_tokens=2)


@pytest.fixture
def client(site):
    with httpx.Client(base_url=site.url, trust_env=False) as client:
        yield client


def send(client, file):
    config = client.get("/config").json()
    values = {component["id"]: component["props"].get("value") for component in config["components"]}
    event = next(each for each in config["dependencies"] if each["backend_fn"] and len(each["inputs"]) > 2)
    message = {"text": "Look", "files": [{"path": file, "meta": {"_type": "gradio.FileData"}}]}
    data = [None, message, *(values[number] for number in event["inputs"][2:])]
    return client.post("/gradio_api/queue/join", json={"data": data, "fn_index": event["id"], "session_hash": "a"})


def test_only_uploaded_files_are_read(site, client, tmp_path):
    private = tmp_path / "private.png"
    private.write_bytes(b"private")
    [uploaded] = client.post("/gradio_api/upload", files={"files": ("a.png", b"mine")}).json()
    assert client.get(f"/gradio_api/file={uploaded}").content == b"mine"

    with socket.create_server(("127.0.0.1", 0)) as other:
        url = f"http://127.0.0.1:{other.getsockname()[1]}/a.png"
        climbing = f"{site.uploads}{'/..' * len(site.uploads.parts)}{private}"
        for name in (str(private), climbing, url, f"{site.uploads}-other/a.png", "pyproject.toml"):
            for response in (send(client, name), client.get("/gradio_api/file=" + name.replace("..", "%2e%2e"))):
                assert (response.status_code, response.text) == (403, "Only files that were uploaded can be used.")
        assert client.get(f"/gradio_api/proxy={url}").status_code == 404
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert not site.asked

    assert send(client, uploaded).status_code == 200
    assert "process_completed" in client.get("/gradio_api/queue/data?session_hash=a").text
    assert list(map(str, site.asked[0][0].images)) == [uploaded]


def test_other_routes_and_bad_events_are_refused(client):
    for route in ("/gradio_api/call/send", "/gradio_api/run/send", "/gradio_api/component_server", "/monitoring"):
        assert client.post(route, json={"data": []}).text == "There is no such page."
    for body, status in [("{", 400), ("[" * 100_000, 400), (json.dumps("a" * 2**24), 413), ('{"path": 1}', 403)]:
        assert client.post("/gradio_api/queue/join", content=body).status_code == status
    assert "default-src 'self'" in client.get("/").headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"},
    ],
)
def test_no_route_answers_another_site(site, client, headers):
    for path in ("/", "/config", "/theme.css", "/gradio_api/heartbeat/a", "/gradio_api/queue/data?session_hash=a"):
        assert client.get(path, headers=headers).status_code == 403
    assert client.post("/gradio_api/queue/join", json={}, headers=headers).status_code == 403
    assert client.post("/gradio_api/upload", files={"files": ("a.png", b"a")}, headers=headers).status_code == 403
    assert not list(site.uploads.rglob("a.png"))
    assert site.uploads.stat().st_mode & 0o077 == 0


def test_proxys_name_needs_the_flag(engine, serve, client):
    proxy = {"Host": "chat.example", "Origin": "https://chat.example"}
    assert client.get("/config", headers=proxy).text.endswith("--allowed_hosts chat.example")
    allowed = serve(engine, allowed_hosts=("chat.example",))
    assert httpx.get(f"{allowed.url}/config", headers=proxy, trust_env=False).status_code == 200


def test_page_works_through_a_tunnel_to_another_port(site, open_tab):
    with contextlib.closing(Proxy(site.url)) as tunnel:
        assert open_tab(tunnel.url.replace("127.0.0.1", "localhost")).ask("Q")


def test_page_on_another_port_can_only_link_to_the_chat(site, browser, tmp_path):
    (tmp_path / "index.html").write_text(f'<a href="{site.url}">Chat</a><iframe src="{site.url}"></iframe>')
    upload = """async url => {
        const body = new FormData();
        body.append("files", new Blob(["a"]), "a.png");
        await fetch(url, {method: "POST", mode: "no-cors", body});
    }"""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other, browser.new_context() as context:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page = context.new_page()
        page.goto(f"http://127.0.0.1:{other.server_port}")
        other.shutdown()
        page.evaluate(upload, f"{site.url}/gradio_api/upload")
        assert not list(site.uploads.rglob("a.png"))
        assert page.frames[1].title() != "tiny"
        page.get_by_text("Chat").click()
        expect(page.locator("#message textarea")).to_be_editable()
        page.evaluate(upload, f"{site.url}/gradio_api/upload")
        assert list(site.uploads.rglob("a.png"))

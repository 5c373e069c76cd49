"""What a client other than the page can make the server do. Each file and address here is the test's own."""

import json
import socket

import httpx
import pytest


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
    event = config["dependencies"][0]
    message = {"text": "Look", "files": [{"path": file, "meta": {"_type": "gradio.FileData"}}]}
    data = [message, *(values[number] for number in event["inputs"][1:])]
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

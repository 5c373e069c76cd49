"""The program, as a process of its own."""

import contextlib
import os
import re
import signal
import socket
import subprocess

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from swiftlite import RequestConfig, SwiftliteError
from swiftlite.cli import app
from tests.support import vision
from tests.support.engines import PATIENCE, assert_idle, load_of, wait_until
from tests.support.programs import SWIFT
from tests.support.servers import served


@contextlib.contextmanager
def started(*arguments, **variables):
    """The process, and the URL that it announces."""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([SWIFT, *map(str, arguments)], env=os.environ | variables, **output) as process:
        try:
            said = ""
            while not (url := re.search(r" at (http://[\d.]+:\d+)", said)):
                line = process.stdout.readline()
                assert line, said
                said += line
            yield process, url[1]
        finally:
            process.kill()


def test_it_stays_private_whatever_the_environment_says_and_cleans_up(load, tmp_path, open_tab):
    model, private = vision.save_vlm(tmp_path / "vlm", "llava"), tmp_path / "private"
    private.mkdir()
    (picture := vision.picture()).save(tmp_path / "a.png")
    variables = {"GRADIO_SERVER_PORT": "1", "GRADIO_ROOT_PATH": "/other", "GRADIO_TEMP_DIR": str(tmp_path / "other")}
    flags = ["--model", model, "--server_port", 0, "--max_new_tokens", 8, "--lang", "zh", "--studio_title", "<i>T</i>"]
    with started("app", *flags, TMPDIR=str(private), **variables) as (process, url):
        tab = open_tab(url)
        assert (tab.page.title(), tab.page.locator("h2").first.text_content()) == ("<i>T</i>", "<i>T</i>")
        tab.attach(tmp_path / "a.png")
        [expected] = load(model).infer([{"messages": vision.chat([picture, "Q"])}], RequestConfig(max_tokens=8))
        assert tab.ask("Q") == expected.choices[0].message.content
        assert tab.page.locator("#stop").text_content().strip() == "停止"
        assert httpx.get(f"{url}/config", trust_env=False).json()["analytics_enabled"] is False
        sockets = psutil.Process(process.pid).net_connections()
        assert {address.ip for each in sockets for address in (each.laddr, each.raddr) if address} == {"127.0.0.1"}
        assert list(private.rglob("a.png"))

        process.send_signal(signal.SIGINT)  # with the tab still open
        assert "Traceback" not in process.communicate(timeout=PATIENCE)[0]
        assert process.returncode == 128 + signal.SIGINT
    assert (list(private.rglob("a.png")), (tmp_path / "other").exists()) == ([], False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--share", "true"], "would open the model to anyone"),
        (["--n", "2"], "--n does not go with"),
        (["--split_reasoning", "true"], "--split_reasoning does not go with"),
        (["--lang", "fr"], "--lang must be"),
        (["--server_port", "65536"], "--server_port must be"),
        (["--allowed_hosts", "https://chat.example"], "--allowed_hosts must be HOST or"),
        (["--api_key", "k"], "the page itself has no login"),
        (["--is_multimodal", "true", "--server_port", "0"], "takes no images"),
        ([], "cannot listen on 127.0.0.1"),
    ],
)
def test_refusals(checkpoint, flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SwiftliteError, match=cause):
        app.run(["--model", checkpoint, "--server_port", str(taken.getsockname()[1]), *flags])


def test_stop_ends_the_work_in_a_server(load, tmp_path, open_tab):
    model, processor = vision.tiny_vlm("smolvlm")
    model.config.text_config.max_position_embeddings = 2**18
    model.generation_config.suppress_tokens = [model.generation_config.eos_token_id]
    engine = load(model, tokenizer=processor, kv_cache_bytes=2**29)
    vision.picture().save(tmp_path / "a.png")
    with served(engine, api_key="k") as server:
        with started("app", "--base_url", f"{server.url}/v1", "--api_key", "k", "--server_port", 0) as (_, url):
            tab = open_tab(url)
            assert tab.page.title() == "tiny"
            tab.attach(tmp_path / "a.png")
            tab.send("Q")
            tab.see_the_answer_grow()
            assert load_of(engine) == 1
            tab.press("stop")
            expect(tab.status).to_have_text("Stopped.")
            wait_until(lambda: not load_of(engine))
        assert_idle(engine)

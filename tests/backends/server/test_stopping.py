"""Clients that leave at any moment, and a server that is told to stop."""

import http.client
import random
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from infer_engines.images.sources import DOWNLOAD_SECONDS
from swiftlite import RequestConfig
from tests.support.engines import PATIENCE, wait_until
from tests.support.programs import SWIFT
from tests.support.servers import CHAT, HELLO, deployed, events_of, refusal
from tests.support.vision import save_vlm

STOPS, CLIENTS = 200, 12  # more clients than the batch takes, so that some stop while they wait
ENDLESS = HELLO | {"ignore_eos": True}
SMALL_CACHE = ["--native_kv_cache_bytes", 2**29]


def stop_at_a_random_moment(server, seed):
    """Inside its body, while it waits, in its prompt, or in its answer."""
    dice = random.Random(seed)
    asked = {"model": dice.choice(["org/tiny", "tuned"]), "n": dice.randint(1, 3), "stream": dice.random() < 0.7}
    asked["messages"] = [{"role": "user", "content": "word " * dice.randint(1, 300)}]
    withheld = 1 if dice.random() < 0.1 else 0
    with server.begin(CHAT, ENDLESS | asked, withheld=withheld, key="secret") as connection:
        if asked["stream"] and not withheld and dice.random() < 0.5:
            assert connection.recv(12) == b"HTTP/1.1 200"
        time.sleep(dice.choice([0, 0.01, 0.3]) * dice.random())


def test_stops_at_random_moments_leak_nothing_and_disturb_nobody(server, engine):
    settings = {"max_tokens": 20, "temperature": 1.0, "seed": 0}
    [wanted] = engine.infer([HELLO], RequestConfig(**settings))
    left_before, answers = server.metric("http_requests_total", status="499"), set()
    with ThreadPoolExecutor(CLIENTS) as clients:
        stops = [clients.submit(stop_at_a_random_moment, server, seed) for seed in range(STOPS)]
        while not all(stop.done() for stop in stops):
            reply = server.post(
                CHAT, HELLO | settings | {"model": "org/tiny"}, headers={"Authorization": "Bearer secret"}
            )
            answers.add(reply.json()["choices"][0]["message"]["content"])
    for stop in stops:
        stop.result()
    wait_until(lambda: server.metric("http_requests_total", status="499") == left_before + STOPS)
    wait_until(server.is_idle)
    assert answers == {wanted.choices[0].text}


def test_sigterm_lets_requests_finish_and_refuses_new_ones(folder):
    with deployed(folder, *SMALL_CACHE, "--shutdown_timeout", 10 * PATIENCE) as server:
        with server.begin(CHAT, ENDLESS | {"max_tokens": 50}, withheld=1) as late, server.begin(CHAT, ENDLESS):
            wait_until(lambda: server.metric("requests_admitted") == 2)
            with server.begin(CHAT, ENDLESS | {"max_tokens": 600, "stream": True}) as connection:
                (answer := http.client.HTTPResponse(connection)).begin()
            server.process.terminate()
            wait_until(lambda: server.get("/health").status_code == 503)
            assert refusal(server.post(CHAT, HELLO)) == (503, "shutting_down")
            late.sendall(b"}")
            assert late.recv(12) == b"HTTP/1.1 200"
            assert events_of(answer.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
            assert server.process.poll() is None
        assert server.process.wait(PATIENCE) == 0
    assert "Traceback" not in server.log()


@pytest.mark.parametrize(("timeout", "second_signal"), [(0.5, None), (10 * PATIENCE, signal.SIGINT)])
def test_deadline_or_second_signal_aborts_what_is_left(folder, threads, timeout, second_signal):
    with deployed(folder, *SMALL_CACHE, "--shutdown_timeout", timeout) as server, server.begin(CHAT, HELLO, withheld=1):
        whole, streamed = (threads.submit(server.post, CHAT, ENDLESS | {"stream": it}) for it in (False, True))
        wait_until(lambda: (server.metric("sequences_running"), server.metric("requests_admitted")) == (2, 3))
        server.process.terminate()
        if second_signal:
            wait_until(lambda: server.get("/health").status_code == 503)
            server.process.send_signal(second_signal)
        assert server.process.wait(PATIENCE / 2) == 0
    [choice] = whole.result().json()["choices"]
    assert (choice["finish_reason"], bool(choice["message"]["content"])) == ("abort", True)
    assert events_of(streamed.result().text)[-1]["choices"][0]["finish_reason"] == "abort"
    assert "Traceback" not in server.log()


def test_stalled_download_gets_a_reply_and_does_not_hold_up_the_exit(tmp_path, threads):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(PATIENCE)
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        image = {"type": "image_url", "image_url": {"url": f"http://{host}/a.png"}}
        flags = [*SMALL_CACHE, "--shutdown_timeout", 0.5, "--allowed_media_domains", host]
        with deployed(save_vlm(tmp_path, "llava"), *flags) as server:
            answer = threads.submit(server.post, CHAT, {"messages": [{"role": "user", "content": [image]}]})
            with silent.accept()[0]:
                server.process.terminate()
                assert refusal(answer.result(PATIENCE)) == (503, "engine_unavailable")
                assert server.process.wait(DOWNLOAD_SECONDS / 2) == 0
    assert "Traceback" not in server.log()


def test_taken_port_is_one_line(folder, server):
    port = server.url.rpartition(":")[2]
    done = subprocess.run([SWIFT, "deploy", "--model", folder, "--port", port], capture_output=True, timeout=PATIENCE)
    assert done.returncode == 1
    assert done.stderr.decode().startswith(f"error: cannot listen on 127.0.0.1 port {port}")
    assert done.stderr.count(b"\n") == 1

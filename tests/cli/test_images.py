"""The commands on a vision-language model, against the oracle."""

import base64
import functools
import http.server
import json
import shutil
import threading
from pathlib import Path

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from swiftlite import RequestConfig
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.batch.results import ResultFile
from swiftlite.cli.chat import Chat
from swiftlite.data import dataset
from swiftlite.templates.prompting import Prompting
from tests.support import oracle, vision
from tests.support.files import chat, records, write

A, B = vision.picture(0), vision.picture(1, (64, 96))
OUT = Path("out.jsonl")


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return vision.save_vlm(tmp_path_factory.mktemp("vlm"), "smolvlm")


@pytest.fixture(autouse=True)
def _pictures(swift):
    A.save("a.png")
    B.save("b.png")
    write("broken.png", vision.encoded(A)[:60])


@pytest.fixture
def url(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def assert_answers(record, *contents):
    model, processor = vision.tiny_vlm("smolvlm")
    tokens = record["logprobs"]["content"]
    inputs = vision.processed(processor, vision.chat(*contents))
    expected = vision.logprobs(model, inputs, [token["token_id"] for token in tokens]).tolist()
    assert [token["logprob"] for token in tokens] == pytest.approx(expected, abs=oracle.TOLERANCE)


def test_job_of_good_and_bad_images_and_its_resumption(infer, vlm, url, monkeypatch):
    inline = "data:image/png;base64," + base64.b64encode(vision.encoded(B)).decode()
    rows = [
        {"query": "Q", "images": ["a.png"]},
        {"query": "Q", "images": ["broken.png"]},
        {"messages": chat("<image>1", "A", "2<image>"), "images": [f"{url}/b.png", "a.png"]},
        {"query": "Q", "images": ["gone.png"]},
        {"messages": chat([{"type": "text", "text": "Q"}, {"type": "image_url", "image_url": {"url": inline}}])},
        {"query": "Q<image>", "images": ["a.png", "b.png"]},
        {"query": "Q", "images": [f"{url}/gone.png"]},
        {"query": "Q", "images": [inline]},
        {"query": "Q"},
    ]
    path = write("a.jsonl", [row | {"id": n} for n, row in enumerate(rows)])
    run = functools.partial(infer, "--logprobs", "true", "--stream", "true", model=vlm, dataset=path)
    outcome, found = run(), records()
    assert (outcome.status, "[QUERY] Q<image>\n" in outcome.out, "base64" in outcome.out) == (3, True, False)
    assert [(record["id"], record.get("images")) for record in found] == [
        (n, row.get("images")) for n, row in enumerate(rows)
    ]
    for row, cause in {1: "broken.png", 3: "no image file", 5: "2 in images, and 1 of <image>", 6: "404"}.items():
        assert cause in found[row]["error"]

    write(OUT, b"".join(OUT.read_bytes().splitlines(keepends=True)[:2]))
    monkeypatch.setattr(dataset, "_CHUNK_BYTES", 1)  # so that the job pauses at each inline image
    assert "after 2 of 9 rows" in run().err
    for job in (found, records()):
        for row, contents in {0: [[A, "Q"]], 2: [[B, "1"], ["A"], ["2", A]], 4: [["Q", B]], 7: [[B, "Q"]]}.items():
            assert_answers(job[row], *contents)
        assert_answers(job[8], ["Q"])

    B.save("a.png")
    assert "the data differs" in run().status


def test_another_processor_is_another_job_and_another_engine(swift, infer, vlm, loads):
    for name in ("same", "darker"):
        shutil.copytree(vlm, name)
    settings = json.loads((path := Path("darker/processor_config.json")).read_text())
    settings["image_processor"]["image_mean"] = [0.9] * 3
    path.write_text(json.dumps(settings))
    data = ["--val_dataset", write("a.jsonl", [{"query": "Q", "image": "a.png", "answer": "A"}]), "--metric", "acc"]
    files = ["--result_path", "1.jsonl", "2.jsonl", "3.jsonl", "--logprobs", "true", "--max_new_tokens", 3]
    outcome = swift("eval", "--model", vlm, "same", "darker", *data, *files)
    assert (outcome.status, len(loads), "darker has another processor" in outcome.err) == (0, 2, True)
    assert_answers(*records("2.jsonl"), [A, "Q"])
    assert records("3.jsonl")[0]["logprobs"] != records("2.jsonl")[0]["logprobs"]
    assert "(the processor differs)" in swift("eval", "--model", "darker", *data, *files[:2], *files[4:]).status


def test_text_model_fails_the_rows_with_images_or_else_the_job(infer):
    rows = [{"query": "Q", "image": "a.png"}, {"query": "Q"}]
    assert "no vision encoder" in infer(dataset=write("a.jsonl", rows[:1])).status
    assert not OUT.exists()
    assert infer(dataset=write("a.jsonl", rows)).status == 3
    assert ["no vision encoder" in record.get("error", "") for record in records()] == [True, False]


def test_chat_asks_for_each_image_and_keeps_it(load, vlm, capfd):
    engine, config = load(vlm), RequestConfig(max_tokens=6)
    typed = ["<image>1", "gone.png", "'a.png'", "Lost<image>", "broken.png", "2<image>", "b.png", "clear", "3", "exit"]
    with (
        create_pipe_input() as keys,
        create_app_session(keys),
        ResultFile(OUT, {"chat": True}) as results,
        Path("stdout").open("w") as stdout,
    ):
        keys.send_text("".join(f"{line}\r" for line in typed))
        Chat(BatchRunner(engine, config, Prompting()), stdout, results, streams=True).converse()
    first, _, _ = found = records()
    chats = [vision.chat([A, "1"]), vision.chat([A, "1"], [first["response"]], ["2", B]), vision.chat(["3"])]
    expected = engine.infer([{"messages": messages} for messages in chats], config)
    assert [record["response"] for record in found] == [each.choices[0].message.content for each in expected]
    assert [record.get("images") for record in found] == [["a.png"], ["a.png", "b.png"], None]
    errors = capfd.readouterr().err
    assert ("no image file 'gone.png'" in errors, "cannot use image 2 of 2" in errors) == (True, True)

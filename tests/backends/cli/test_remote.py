"""The commands on a server's model. The server is real, on a thread of this process."""

import copy
import json
from pathlib import Path

import pytest

from infer_engines.images.resizing import Resizing
from swiftlite import AdapterRequest, InferRequest, RequestConfig
from swiftlite.batch.results import ResultFile
from swiftlite.server.models import Model
from swiftlite.templates.prompting import Prompting
from tests.cli.checks import assert_written_by
from tests.support import models, oracle, vision
from tests.support.files import SUMS, records, write
from tests.support.servers import served

OUT = Path("out.jsonl")
REMOTE = ("--infer_backend", "remote", "--logprobs", "true")


def test_job_resumes_only_on_the_same_process_and_weights(infer, load, checkpoint, reference):
    engine, flags = load(checkpoint), (*REMOTE, "--remote_api_key", "secret")
    with served(engine, api_key="secret") as server:
        assert "key" in infer(*REMOTE, model=server.url).status
        assert infer(*flags, model=server.url).status == 0
        write(OUT, OUT.read_bytes()[:-9])
        assert "after 5 of 6 rows" in infer(*flags, "--remote_timeout", 60, model=f"{server.url}/v1/").err
        assert_written_by(reference)
        assert (len(records()), b"secret" in OUT.read_bytes()) == (6, False)
        engine.update_weights(models.tiny(seed=1))
        assert "weight_version was 0 and is now 1" in infer(*flags, model=server.url).status
    with served(engine, api_key="secret") as server:
        assert "the server differs" in infer(*flags, model=server.url).status


def test_update_during_a_job_stops_it(infer, load, checkpoint, reference, monkeypatch):
    engine, append = load(checkpoint, max_num_seqs=1), ResultFile.append

    def append_and_update(results, record):
        append(results, record)
        if not record["row"]:
            engine.update_weights(models.tiny(seed=1))

    monkeypatch.setattr(ResultFile, "append", append_and_update)
    with served(engine) as server:  # with more rows than are sent ahead
        outcome = infer(*REMOTE, model=server.url, dataset=write("many.jsonl", SUMS * 1000))
    assert "went from version 0 to 1" in outcome.status
    assert_written_by(reference)


def test_eval_compares_the_servers_adapters(swift, load, checkpoint):
    tuned = {name: models.with_lora(models.tiny(), seed=seed) for seed, name in enumerate("ab")}
    for name, model in tuned.items():
        model.save_pretrained(name)
    with served(load(checkpoint), *(Model(name, adapter=AdapterRequest(name, name)) for name in tuned)) as server:
        flags = [*REMOTE, "--model", server.url, "--val_dataset", "sums.jsonl#2", "--max_new_tokens", 3]
        outcome = swift("eval", *flags, "--adapters", *tuned, "--metric", "acc", "--json", "true")
        assert "'c'" in swift("infer", *flags, "--adapters", "c").status
    assert list(json.loads(outcome.out)) == list(tuned)
    for name, model in tuned.items():
        assert_written_by(model, *Path("eval_output", name).iterdir())


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--merge_lora", "true"], "give it to the server"), ([], "takes a server's URL")]
)
def test_refusals(infer, flags, cause):
    assert cause in infer(*REMOTE, *flags).status


def test_prompt_is_the_servers_unless_a_flag_says_otherwise(infer, load, checkpoint, reference):
    tuned = models.with_lora(models.tiny())
    tuned.save_pretrained("a")
    adapter = Model("a", Prompting("chatml", "Tuned."), AdapterRequest("a", "a"))
    with served(load(checkpoint), adapter, base=Model("tiny", Prompting(system="Base."))) as server:
        for system, flags in {"Base.": [], "Tuned.": ["--adapters", "a"], "Mine.": ["--system", "Mine."]}.items():
            assert infer(*REMOTE, *flags, model=server.url, dataset="sums.jsonl#1", path=system).status == 0
            assert_written_by(tuned if system == "Tuned." else reference, system, system)


def test_size_of_images_is_the_servers(infer, load, monkeypatch):
    model, processor = vision.tiny_vlm("qwen2_vl")
    processor = copy.deepcopy(processor)
    Resizing(8000, 28, 4, 16384).set_on(processor)
    vision.picture(0, (300, 200)).save("a.bmp")  # a file so large that a PNG is sent in its place
    rows = write("a.jsonl", [{"query": "Q", "images": ["a.bmp"]}])
    config = RequestConfig(max_tokens=3, logprobs=True)
    with served(engine := load(model, tokenizer=processor)) as server:
        assert infer(*REMOTE, model=server.url, dataset=rows).status == 0
        [local] = engine.infer([InferRequest("<image>Q", images=["a.bmp"])], config)
        found = [token["logprob"] for token in records()[0]["logprobs"]["content"]]
        assert found == pytest.approx(local.choices[0].token_logprobs, abs=oracle.TOLERANCE)
        monkeypatch.setenv("MAX_PIXELS", "9000")
        assert "the server has other sizes" in infer(*REMOTE, model=server.url, dataset=rows).status


def test_harness_task(swift, load):
    Path("tasks").mkdir()
    task = {"task": "sums", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "sums.jsonl"}}}
    task |= {"test_split": "test", "output_type": "loglikelihood", "doc_to_text": "question", "doc_to_target": "answer"}
    write("tasks/sums.yaml", json.dumps(task | {"metric_list": [{"metric": "acc"}]}))
    flags = ["--infer_backend", "remote", "--eval_dataset", "sums", "--include_path", "tasks", "--eval_limit", 4]
    with served(load(models.scripted(models.encode("assistant\n0")))) as server:
        scores = json.loads(swift("eval", "--model", server.url, *flags, "--json").out)
    assert scores[server.url]["sums/acc,none"]["value"] == 0.25

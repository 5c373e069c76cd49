"""Local tasks through the real lm-evaluation-harness, with its `hf` model as the oracle."""

import json
import math
import random
import shutil
import sys
from functools import partial

import datasets
import lm_eval
import pytest
import torch
import yaml
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM, hash_args
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from scipy import stats

from infer_engines.backends.vllm.requests import check_scoring
from swiftlite import AdapterRequest, InvalidRequestError, SwiftliteError, UnsupportedError, load_engine
from swiftlite.evaluation import harness
from swiftlite.evaluation.harness import SwiftliteLM
from swiftlite.evaluation.tasks import Tasks
from tests.support import models

MAX_LENGTH = 96
LONG = " ".join(f"Box {number} holds {number * 7} nails." for number in range(20))  # two windows and a part
QUESTIONS = ["Which river is the longest?", "What is 2 + 3?", "Name a colour. ", f"{LONG} How many nails?"]
GENERATION = {"until": ["ing", "\n\n"], "max_gen_toks": 8, "do_sample": False}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": ["the Nile", "five", "red"],
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "complete": {"output_type": "loglikelihood", "doc_to_target": "target", "metric_list": [{"metric": "acc"}]},
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
        "num_fewshot": 0,
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "target",
        "generation_kwargs": GENERATION,
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module", autouse=True)
def quick_and_offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        # Each takes seconds: an index of the harness's own tasks, and a list of the installed packages.
        patch.setattr("lm_eval.tasks.TaskManager", local_tasks)
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
        yield


def local_tasks(**options):
    return TaskManager(**options | {"include_defaults": False})


@pytest.fixture(scope="module")
def engine(checkpoint):
    with load_engine(checkpoint, dtype="float32", device="cpu") as engine:
        yield engine


@pytest.fixture(scope="module")
def ours(engine):
    return SwiftliteLM(engine, max_length=MAX_LENGTH)


@pytest.fixture(scope="module")
def theirs(checkpoint):
    return hf(checkpoint)


@pytest.fixture(scope="module")
def folder(theirs, tmp_path_factory):
    """The first two rows' targets are what the model itself would say."""
    folder = tmp_path_factory.mktemp("tasks")
    own = theirs.generate_until(requests(*((question, {"max_gen_toks": 2}) for question in QUESTIONS[:2])))
    targets = [*own, " red", " many nails"]
    rows = [{"question": QUESTIONS[row], "target": targets[row], "label": row % 3} for row in range(4)]
    (folder / "rows.json").write_text(json.dumps(rows))
    for name, task in TASKS.items():
        write_task(folder, name, **task)
    return folder


def write_task(folder, name, rows="rows.json", **task):
    shared = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / rows)}},
        "test_split": "test",
        "doc_to_text": "question",
        "target_delimiter": "",
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(shared | task))


def hf(pretrained, **options):
    return HFLM(pretrained, **{"device": "cpu", "dtype": "float32", "max_length": MAX_LENGTH} | options)


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


def replies(model, folder, **options):
    """What the model gave the harness for each request of each task."""
    manager = local_tasks(include_path=folder)
    results = lm_eval.simple_evaluate(model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, **options)
    return {name: [reply for row in rows for [reply] in row["resps"]] for name, rows in results["samples"].items()}


def assert_same_likelihoods(got, expected):
    assert [total for total, _ in got] == pytest.approx([total for total, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in got] == [greedy for _, greedy in expected]


def assert_same_replies(got, expected):
    assert_same_likelihoods(got["choose"] + got["complete"], expected["choose"] + expected["complete"])
    assert got["read"] == pytest.approx(expected["read"], abs=1e-3)
    assert got["write"] == expected["write"]


@pytest.fixture(scope="module")
def plain_replies(theirs, folder):
    return replies(theirs, folder)


def test_plain_tasks_get_the_replies_of_hf(ours, folder, plain_replies):
    assert len(models.encode(LONG)) > 2 * MAX_LENGTH
    assert {greedy for _, greedy in plain_replies["complete"]} == {True, False}
    assert_same_replies(replies(ours, folder), plain_replies)


def test_few_shot_chats_get_the_replies_of_hf(ours, theirs, folder, plain_replies):
    chat = {"apply_chat_template": True, "system_instruction": "Be brief.", "num_fewshot": 1}
    expected = replies(theirs, folder, **chat)
    assert expected["write"] != plain_replies["write"]
    assert_same_replies(replies(ours, folder, **chat), expected)


def test_the_registered_name_loads_another_backend(checkpoint, folder, plain_replies):
    arguments = f"pretrained={checkpoint},backend=transformers,dtype=float32,max_length={MAX_LENGTH}"
    assert_same_replies(replies("swiftlite", folder, model_args=arguments, device="cpu"), plain_replies)


def test_is_greedy_needs_every_token_and_ignores_the_generation_config(load, tmp_path):
    model = models.small()
    with torch.no_grad():
        model.lm_head.weight *= 4  # so that some of the greedy tokens are sure, and some doubtful
        path = models.random_ids(5)
        for _ in range(10):
            path.append(int(model(torch.tensor([path])).logits[0, -1].argmax()))
        logprobs = model(torch.tensor([path])).logits[0, 4:-1].log_softmax(-1)
    best, second = logprobs.topk(2).values.T
    assert best.min() < math.log(0.5) < best.max()
    assert (second[1:] > best.cummin(0).values[:-1]).any()  # a wrong token that is not its target's least likely
    runners_up = logprobs.topk(2).indices[:, 1].tolist()
    targets = [path[5:], *([*path[5 : 5 + place], rival] for place, rival in enumerate(runners_up))]
    scored = [(("", ""), path[:5], target) for target in targets]
    expected = hf(model, tokenizer=models.smol_tokenizer())._loglikelihood_tokens(scored)
    assert [greedy for _, greedy in expected] == [True] + [False] * 10

    hostile = {"do_sample": True, "repetition_penalty": 9.0, "suppress_tokens": path[5:], "eos_token_id": path[5:]}
    ours = SwiftliteLM(load(models.save(model, tmp_path, **hostile)))
    assert_same_likelihoods(ours._loglikelihood_tokens(scored), expected)


def test_scores_survive_being_split_over_calls(ours, theirs, monkeypatch):
    monkeypatch.setattr(harness, "_MAX_TARGETS_A_CALL", 2)
    pairs = requests(*((question, " red") for question in [*QUESTIONS, "", QUESTIONS[0]]))
    assert_same_likelihoods(ours.loglikelihood(pairs), theirs.loglikelihood(pairs))


def test_a_full_context_is_scored_one_token_short(load, checkpoint, theirs):
    ours = SwiftliteLM(load(checkpoint, max_model_len=MAX_LENGTH + 1))
    assert ours.max_length == MAX_LENGTH + 1
    text = requests((LONG,))
    assert ours.loglikelihood_rolling(text) == pytest.approx(theirs.loglikelihood_rolling(text), abs=1e-3)


def test_bos_is_added_as_hf_adds_it(engine, ours, checkpoint):
    with_bos, expected = SwiftliteLM(engine, add_bos_token=True), hf(checkpoint, add_bos_token=True)
    assert with_bos.tok_encode("Hi") == [1, *ours.tok_encode("Hi")]
    for text in ("Hi", "<|im_start|>Hi"):
        assert with_bos.tok_encode(text) == expected.tok_encode(text)


def test_answers_are_cut_and_penalised_as_hf_does(ours, theirs):
    [whole] = theirs.generate_until(requests(("Hello", {"max_gen_toks": 8})))
    settings = [{"until": [whole[9:14]]}, {"repetition_penalty": 0.2}, {"num_beams": 3, "until": ["\n\n"]}]
    asked = requests(*(("Hello", {"max_gen_toks": 8} | each) for each in settings))
    expected = [answer for request in asked for answer in theirs.generate_until([request])]
    assert whole not in expected
    assert ours.generate_until(asked) == expected


def test_thinking_is_left_out_as_hf_does_and_a_refused_system_message_is_kept(engine, theirs, monkeypatch):
    asked = requests(("Hello", {"max_gen_toks": 8}))
    [whole] = theirs.generate_until(asked)
    template = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' else m.content }}{% endfor %}"
    options = {"think_end_token": whole[9:14], "chat_template_args": {"chat_template": template}}
    for name, value in options.items():
        monkeypatch.setattr(theirs, name, value)
    ours = SwiftliteLM(engine, **options)
    assert ours.generate_until(asked) == theirs.generate_until(asked) != [whole]
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    assert (ours.apply_chat_template(chat), theirs.apply_chat_template(chat)) == ("Be brief.\n\nHello", "Hello")


def test_prompt_past_the_context_is_cut_only_with_max_length(load, checkpoint):
    engine, long = load(checkpoint, max_model_len=16), "one two three " * 8
    for kind, arguments in [("generate_until", (long, {"max_gen_toks": 2})), ("loglikelihood", (long, "four"))]:
        with pytest.raises(InvalidRequestError, match=r"a prompt has 2\d tokens.*max_length=16"):
            getattr(SwiftliteLM(engine), kind)(requests(arguments))
        assert len(getattr(SwiftliteLM(engine, max_length=16), kind)(requests(arguments))) == 1
    assert SwiftliteLM(engine).loglikelihood_rolling(requests((long,)))[0] < 0


def test_a_backend_that_scores_less_than_its_context_gets_shorter_windows(load, checkpoint, theirs, monkeypatch):
    engine = load(checkpoint, max_model_len=MAX_LENGTH + 2)

    def check_as_vllm(job):
        check_scoring(job, MAX_LENGTH + 2)

    monkeypatch.setattr(engine.core.backend, "check", check_as_vllm)
    ours, text = SwiftliteLM(engine), requests((LONG,))
    assert ours.max_length == MAX_LENGTH + 2
    assert ours.loglikelihood_rolling(text) == pytest.approx(theirs.loglikelihood_rolling(text), abs=1e-3)


def test_samples_differ_between_repeats_and_follow_the_seed(engine):
    asked = requests(("Hello", {"max_gen_toks": 3, "do_sample": True, "temperature": 1.0})) * 2
    first, again, other = (SwiftliteLM(engine, seed=seed).generate_until(asked) for seed in (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == 4


def test_an_adapter_serves_every_kind_of_request(engine, ours, tmp_path):
    tuned = models.with_lora(models.tiny())
    tuned.save_pretrained(tmp_path)
    adapted = SwiftliteLM(engine, adapter_request=AdapterRequest("tuned", tmp_path))
    expected = hf(tuned.merge_and_unload(), tokenizer=models.smol_tokenizer())
    asked = requests(("Hello", {"max_gen_toks": 2}))
    [answer] = expected.generate_until(asked)
    assert adapted.generate_until(asked) == [answer] != ours.generate_until(asked)
    hello = models.encode("Hello")
    pair = [(("", ""), hello, [int(expected.model(torch.tensor([hello])).logits[0, -1].argmax())])]
    assert expected._loglikelihood_tokens(pair)[0][1]
    assert_same_likelihoods(adapted._loglikelihood_tokens(pair), expected._loglikelihood_tokens(pair))


def test_replies_reach_the_cache_hook(engine, tmp_path):
    model = SwiftliteLM(engine)
    cache = CachingLM(model, str(tmp_path / "cache.db"))
    asked = {
        "loglikelihood": ("Hello", " there"),
        "loglikelihood_rolling": ("Hello there",),
        "generate_until": ("Hello", {"max_gen_toks": 2}),
    }
    with cache.dbdict:
        for kind, arguments in asked.items():
            [reply] = getattr(model, kind)(requests(arguments))
            assert cache.dbdict[hash_args(kind, arguments)] == reply


@pytest.mark.parametrize(
    ("gen_kwargs", "error", "message"),
    [
        ({"typical_p": 0.5}, UnsupportedError, "no generation kwarg 'typical_p'"),
        ({"do_sample": True}, InvalidRequestError, "needs a temperature"),
        ({"max_gen_toks": MAX_LENGTH}, InvalidRequestError, "no room for a prompt"),
    ],
)
def test_generation_kwargs_that_cannot_apply_are_refused(ours, gen_kwargs, error, message):
    with pytest.raises(error, match=message):
        ours.generate_until(requests(("Hello", gen_kwargs)))


def test_options_and_targets_that_cannot_apply_are_refused(engine, ours):
    with pytest.raises(InvalidRequestError, match="loading options dtype"):
        SwiftliteLM(engine, dtype="bfloat16")
    with pytest.raises(InvalidRequestError, match=f"context of {models.CONTEXT}"):
        SwiftliteLM(engine, max_length=models.CONTEXT + 1)
    with pytest.raises(InvalidRequestError, match=f"needs 1 to {MAX_LENGTH}"):
        ours.loglikelihood(requests(("Hello", LONG)))


def test_the_command_line_runs_the_model(checkpoint, folder, monkeypatch, capsys):
    command = ["harness", "--model", "swiftlite", "--tasks", "complete", "--include_path", str(folder)]
    monkeypatch.setattr("lm_eval.__main__.setup_logging", lambda: None)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # the harness sets it, and this puts it back
    monkeypatch.setattr(sys, "argv", [*command, "--model_args", f"pretrained={checkpoint},dtype=float32"])
    harness.main()
    [row] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|complete")]
    assert "0.5" in [cell.strip() for cell in row.split("|")]

    monkeypatch.setattr(sys, "argv", [*command, "--model_args", f"pretrained={checkpoint},backend=nativ"])
    with pytest.raises(SystemExit, match="did you mean 'native'"):
        harness.main()


def test_tasks_give_scores_and_run_again_on_new_weights(load, checkpoint, folder, tmp_path):
    engine = load(checkpoint)
    tasks = Tasks(["complete", "read", "write"], include_path=str(folder), limit=3)
    run = partial(tasks.run, engine, chat=False, system=None, seed=0)
    state = random.getstate()
    scores = run(gen_kwargs={"max_tokens": 2}, output=tmp_path / "new" / "results.json")
    assert random.getstate() == state
    assert scores.keys() == {"complete/acc,none", "read/bits_per_byte,none", "write/exact_match,none"}
    accuracy = scores["complete/acc,none"]
    low, high = stats.binomtest(2, 3).proportion_ci(method="wilson")
    assert [accuracy.low, accuracy.value, accuracy.high] == pytest.approx([low, 2 / 3, high], abs=1e-4)
    assert math.isnan(scores["read/bits_per_byte,none"].low)
    assert scores["write/exact_match,none"].value == pytest.approx(2 / 3)
    saved = json.loads((tmp_path / "new" / "results.json").read_text())
    assert saved["results"]["complete"]["acc,none"] == accuracy.value

    assert run(gen_kwargs={"max_tokens": 2, "temperature": 5.0})["write/exact_match,none"].value == 0
    engine.update_weights(models.tiny(seed=1))
    assert run(gen_kwargs={})["complete/acc,none"].value == 0


def test_mistakes_in_tasks_are_one_line_before_any_model(folder, tmp_path, monkeypatch):
    with pytest.raises(InvalidRequestError, match="no task 'chose': did you mean 'choose'"):
        Tasks(["chose"], include_path=str(folder))
    write_task(tmp_path, "lost", **TASKS["choose"])
    with pytest.raises(SwiftliteError, match=r"\Acannot load lost: .*rows\.json.*\Z"):
        Tasks(["lost"], include_path=str(tmp_path))
    write_task(tmp_path, "unsafe", rows=folder / "rows.json", unsafe_code=True, **TASKS["write"])
    with pytest.raises(UnsupportedError, match="executes the model's answers"):
        Tasks([str(tmp_path / "unsafe.yaml")])
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(SwiftliteError, match=r"pip install 'swiftlite\[eval\]'"):
        Tasks(["choose"])


def test_ms_swift_checkpoint_is_loaded_as_trained_or_refused(checkpoint, tmp_path, monkeypatch):
    def options(saved, **given):
        (folder / "args.json").write_text(json.dumps({"swift_version": "4", **saved}))
        return harness._engine_for(str(folder), None, given)

    folder = shutil.copytree(checkpoint, tmp_path / "trained")
    monkeypatch.setattr(harness, "load_engine", lambda model, **options: options)
    plugin, qlora = {"external_plugins": ["gone.py"]}, {"quant_method": "bnb", "quant_bits": 4}
    assert options({"torch_dtype": "float16", **plugin}, ignore_plugins=True) == {"dtype": "float16"}
    assert options(qlora, load_args=False) == {}
    for saved in (plugin, qlora):
        with pytest.raises(UnsupportedError, match="load_args=False"):
            options(saved)

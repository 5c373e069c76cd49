"""The real ms-swift trains on our engine. Runs by the flag have their own processes, and the rest share this one."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from swift.pipelines import infer_main, rlhf_main, sampling_main
from swift.template import TEMPLATE_MAPPING

from infer_engines.errors import InvalidRequestError
from swiftlite.cli import infer
from swiftlite.integrations.ms_swift import PLUGIN
from tests.backends.environments import ROOT
from tests.backends.ms_swift_training.qwen import save_qwen
from tests.support import models, oracle, servers, vision
from tests.support.files import chat, records, write
from tests.support.programs import SWIFT

WITNESS, FILE_STORE = (str(Path(__file__).with_name(name)) for name in ("witness.py", "file_store.py"))
TEXT = {"model_type": "llama", "template": "chatml"}
TRAINING = {
    **{"torch_dtype": "float32", "bf16": False, "fp16": False, "use_cpu": True, "report_to": "none"},
    **{"max_steps": 2, "save_steps": 1, "logging_steps": 1, "learning_rate": 0.01, "lr_scheduler_type": "constant"},
    **{"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "dataloader_num_workers": 0},
    **{"max_completion_length": 6, "temperature": 0.8, "output_dir": "out", "add_version": False},
    **{"callbacks": "witness", "lora_dropout": 0},
}
GRPO = TRAINING | {"rlhf_type": "grpo", "reward_funcs": "vowels", "num_generations": 4}
GKD = TRAINING | {"rlhf_type": "gkd", "lmbda": 1}


def flags(given):
    lists = {name: value if isinstance(value, list) else [value] for name, value in given.items()}
    return [str(word) for name, values in lists.items() for word in (f"--{name}", *values)]


def run(*command, **variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


def one_question():
    return str(write("rows.jsonl", [{"messages": chat("What is 2 + 2?", "4")}] * 8))


def rollouts(folder="out", rank=0, steps=(0, 1)):
    """Having checked that the trainer trains on the sampled ids, with the engine's logprobs of them."""
    found = records(f"{folder}/rollouts-{rank}.jsonl")
    assert [each["step"] for each in found] == list(steps)
    for each in found:
        turns = [turn for ids in each["sampled"] for turn in (ids if isinstance(ids[0], list) else [ids])]
        assert each["trained"] == [token_id for turn in turns for token_id in turn]
        assert each["engine_logprobs"] == pytest.approx(each["trainer_logprobs"], abs=oracle.TOLERANCE)
    history = json.loads(Path(f"{folder}/checkpoint-2/trainer_state.json").read_text())["log_history"]
    assert all(entry["grad_norm"] > 0 for entry in history)  # or stale weights would pass
    return found


def assert_both_infer_alike(checkpoint_flag, rows, **for_ms_swift):
    given = flags(checkpoint_flag | {"val_dataset": rows, "max_new_tokens": 4, "temperature": 0, "logprobs": True})
    assert infer.run([*given, "--result_path", "ours.jsonl"]) == 0
    infer_main([*given, *flags(for_ms_swift), "--result_path", "theirs.jsonl"])
    for ours, theirs in zip(records("ours.jsonl"), records("theirs.jsonl"), strict=True):
        assert ours["response"] == theirs["response"]
        our_logprobs, their_logprobs = ([t["logprob"] for t in row["logprobs"]["content"]] for row in (ours, theirs))
        assert our_logprobs == pytest.approx(their_logprobs, abs=oracle.TOLERANCE)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return models.save(models.tiny(seed=1), tmp_path_factory.mktemp("teacher"))


def test_flag_trains_grpo_with_lora_over_several_turns_on_two_ranks(folder):
    terse = models.tiny()  # its turns end by themselves, or ms-swift would end them with ids that nobody sampled
    terse.get_input_embeddings().weight.data[:, 0] = 30
    terse.lm_head.weight.data[models.EOS, 0] = 0.85
    given = (
        GRPO | TEXT | {"model": models.save(terse, folder / "base"), "dataset": one_question(), "tuner_type": "lora"}
    )
    given |= {"max_completion_length": 64, "learning_rate": 0.001, "ddp_backend": "gloo"}
    given |= {"multi_turn_scheduler": "asks_again", "max_turns": 3, "rollout_importance_sampling_mode": "token_mask"}
    given |= {"external_plugins": [WITNESS, FILE_STORE], "rollout_backend": "native"}
    in_files = {"MEETING_FILE": str(folder / "ranks"), "PET_RDZV_ENDPOINT": str(folder / "agents")}
    in_files |= {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_CONF": "store_type=file", "PET_LOCAL_ADDR": "127.0.0.1"}
    run(SWIFT, "rlhf", *flags(given), NPROC_PER_NODE="2", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", **in_files)

    first, second = rollouts(rank=0), rollouts(rank=1)
    assert {len(turns) for step in first for turns in step["sampled"]} == {2, 3}
    assert {len(turns) for step in second for turns in step["sampled"]} == {1}
    openings = [tuple(turns[0]) for step in first + second for turns in step["sampled"] if turns[0][1:]]
    assert len(set(openings)) == len(openings) > 8  # though all have one prompt
    logged = json.loads(Path("out/checkpoint-2/trainer_state.json").read_text())["log_history"]
    assert [entry["rollout_correction/is_weight_mean"] for entry in logged] == pytest.approx([1, 1], abs=1e-4)


def test_flag_in_a_file_trains_gkd_and_both_programs_load_the_checkpoint(checkpoint, teacher):
    given = GKD | TEXT | {"model": checkpoint, "dataset": one_question(), "tuner_type": "lora"}
    given |= {"teacher_model": teacher, "teacher_model_type": "llama", "external_plugins": [WITNESS]}
    given |= {"rollout_backend": "transformers", "rollout_options": {"share_weights": False}}
    Path("gkd.json").write_text(json.dumps(given))
    run(SWIFT, "rlhf", "gkd.json")

    rollouts()
    assert json.loads(Path("out/checkpoint-2/args.json").read_text())["external_plugins"] == [WITNESS]
    trained = {"adapters": "out/checkpoint-2"}
    assert_both_infer_alike(trained, rows := str(write("test.jsonl", [{"messages": chat("Hi", "")}])))
    greedy = {"dataset": rows, "temperature": 0, "max_new_tokens": 4, "num_return_sequences": 1}
    sampling_main(flags(trained | greedy | {"output_file": "sampled", "external_plugins": PLUGIN}))
    assert records("sample_output/sampled")[0]["messages"][-1]["content"] == records("ours.jsonl")[0]["response"]


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_vl"])
def test_plugin_file_trains_grpo_with_images(kind):
    """The processor's own bounds would shrink the first image, and ms-swift's keep it."""
    for seed, size in enumerate([(250, 150), (40, 70)]):
        vision.picture(seed, size).save(f"{seed}.png")
    rows = [
        {"messages": chat("<image>What is it?"), "images": ["0.png"]},
        {"messages": chat("Is <image> like <image>?"), "images": ["1.png", "0.png"]},
    ]
    given = GRPO | {
        "model": save_qwen(kind, "base"),
        "model_type": kind,
        "template": kind,
        "dataset": write("rows.jsonl", rows * 2),
    }
    given |= {"tuner_type": "lora", "freeze_vit": False, "num_generations": 2, "max_completion_length": 3}
    rlhf_main(flags(given | {"external_plugins": [WITNESS, PLUGIN]}))

    rollouts()
    assert_both_infer_alike({"adapters": "out/checkpoint-2"}, str(write("test.jsonl", rows)))


def test_resumed_run_samples_as_if_it_had_not_stopped(checkpoint):
    """With a copy of the plugin, which the checkpoint then names."""
    Path("copy.py").write_text(PLUGIN.read_text())
    given = GRPO | TEXT | {"model": checkpoint, "dataset": one_question(), "tuner_type": "full"}
    given |= {"external_plugins": [WITNESS, "copy.py"]}
    rlhf_main(flags(given))
    rlhf_main(flags(given | {"output_dir": "resumed", "resume_from_checkpoint": "out/checkpoint-1"}))

    assert rollouts("resumed", steps=[1])[0]["sampled"] == rollouts()[1]["sampled"]
    assert_both_infer_alike({"model": "out/checkpoint-2"}, str(write("test.jsonl", [{"messages": chat("Hi")}])))


def test_plugin_file_trains_gkd_on_a_server(checkpoint, teacher, load):
    given = GKD | TEXT | {"model": checkpoint, "dataset": one_question(), "tuner_type": "full"}
    given |= {"teacher_model": teacher, "teacher_model_type": "llama", "external_plugins": [WITNESS, PLUGIN]}
    engine = load(checkpoint)
    with servers.served(engine, admin_key="k-4711") as server:
        os.environ.update(SWIFTLITE_ROLLOUT_URL=server.url, SWIFTLITE_ROLLOUT_OPTIONS='{"admin_key": "k-4711"}')
        Path("gkd.yaml").write_text("rollout_options: {admin_key: k-4711}")
        os.environ["SWIFT_CONFIG_FILE"] = "gkd.yaml"  # as ms-swift's command line leaves it
        rlhf_main(flags(given))

    rollouts()
    assert engine.weight_version == 2
    assert not [file for file in Path("out").rglob("*.*") if b"k-4711" in file.read_bytes()]


def test_gym_rewards_count_with_a_prompt_over_max_length_and_a_special_token_in_a_stop_word(checkpoint):
    given = GRPO | TEXT | {"model": checkpoint, "dataset": one_question(), "external_plugins": [WITNESS, PLUGIN]}
    given |= {"gym_env": "generous", "multi_turn_scheduler": "gym_scheduler", "max_turns": 2}
    rlhf_main(flags(given | {"max_length": 4, "stop_words": "ok<|im_end|>"}))

    rollouts()
    for entry in json.loads(Path("out/checkpoint-2/trainer_state.json").read_text())["log_history"]:
        assert entry["reward"] == pytest.approx(entry["rewards/Vowels/mean"] + 100)


@pytest.mark.parametrize("flag", ["external_plugins", "custom_register_path"])
def test_checkpoints_own_plugins_are_loaded_beside_ours(checkpoint, monkeypatch, flag):
    monkeypatch.setitem(TEMPLATE_MAPPING, "chatml", TEMPLATE_MAPPING["chatml"])  # to be put back
    Path("pirate.py").write_text(
        "from dataclasses import replace\nfrom swift.template import TEMPLATE_MAPPING as known\n"
        "known['chatml'] = replace(known['chatml'], default_system='Talk like a pirate.')"
    )
    saved = TEXT | {"swift_version": "4.6.0", "external_plugins": ["pirate.py"]}
    Path(shutil.copytree(checkpoint, "trained"), "args.json").write_text(json.dumps(saved))
    given = {"model": "trained", "dataset": write("rows.jsonl", [{"messages": chat("Hi", "")}]), "output_dir": "out"}
    given |= {"torch_dtype": "float32", "max_new_tokens": 5, "temperature": 0, "num_return_sequences": 1}
    sampling_main(flags(given | {"output_file": "ours", flag: PLUGIN}))
    arguments = json.loads(Path("out/args.json").read_text())
    assert (arguments["external_plugins"], arguments["custom_register_path"]) == (["pirate.py"], [])

    sampling_main(flags(given | {"output_file": "told", "system": "Talk like a pirate.", "load_args": False} | TEXT))
    assert records("out/ours")[0]["messages"][-1] == records("out/told")[0]["messages"][-1]


def test_sample_loses_no_row_to_a_batch_or_a_piece_that_is_not_full(checkpoint):
    rows = write("rows.jsonl", [{"messages": chat(question, "")} for question in "abcde"])
    given = TEXT | {"model": checkpoint, "dataset": rows, "max_new_tokens": 1, "num_return_sequences": 1}
    given |= {"dataset_shuffle": False, "output_dir": "out", "external_plugins": PLUGIN}

    def questions(name, **more):
        sampling_main(flags(given | more | {"output_file": name}))
        return "".join(row["messages"][0]["content"] for row in records(f"out/{name}"))

    assert questions("all", num_sampling_batch_size=2) == "abcde"
    assert [questions(f"piece{n}", num_sampling_batch_size=32, data_range=[n, 2]) for n in (0, 1)] == ["ab", "cde"]


def test_infer_sizes_images_as_the_installed_template_does_without_args_json():
    """The processor's own bounds would shrink the first image."""
    for seed, size in enumerate([(320, 320), (20, 20)]):
        vision.picture(seed, size).save(f"{seed}.png")
    rows = write("test.jsonl", [{"messages": chat("<image>What is it?"), "images": [f"{n}.png"]} for n in (0, 1)])
    given = {"model": save_qwen("qwen3_vl", "base"), "template": "qwen3_vl", "torch_dtype": "float32"}
    assert_both_infer_alike(given, str(rows), model_type="qwen3_vl")


def test_sample_gives_ms_swifts_own_greedy_answers_and_repeatable_samples(checkpoint):
    rows = write("rows.jsonl", [{"messages": chat(question, "")} for question in ("Hi", "Why?", "Hi")])
    given = TEXT | {"model": checkpoint, "dataset": rows, "torch_dtype": "float32", "max_new_tokens": 5}
    given |= {"num_return_sequences": 3, "dataset_shuffle": False, "output_dir": "out"}

    def answers(name, **more):
        sampling_main(flags(given | more | {"output_file": name}))
        return [row["messages"][-1]["content"] for row in records(f"out/{name}")]

    theirs = answers("theirs", temperature=0, engine_kwargs='{"template_type": "chatml"}')
    assert len(theirs) == 9
    assert answers("ours", temperature=0, external_plugins=PLUGIN) == theirs
    run(SWIFT, "sample", *flags(given | {"output_file": "flag", "rollout_backend": "native"}))
    samples = answers("plugin", external_plugins=PLUGIN)
    assert len(set(samples)) == 9
    assert samples == [row["messages"][-1]["content"] for row in records("out/flag")]


def test_plugin_file_refuses_vllm_beside_it(checkpoint):
    given = GRPO | TEXT | {"model": checkpoint, "dataset": one_question(), "external_plugins": [WITNESS, PLUGIN]}
    with pytest.raises(InvalidRequestError, match="--use_vllm true"):
        rlhf_main(flags(given | {"use_vllm": True, "vllm_mode": "colocate"}))


def test_example(checkpoint):
    script = ROOT / "examples" / "ms_swift_grpo.sh"
    path = os.pathsep.join([str(SWIFT.parent), os.environ["PATH"]])
    run("sh", script, *flags({"model": checkpoint, "max_steps": 1, "output_dir": "out", "use_cpu": True}), PATH=path)
    [state] = Path("out").glob("*/checkpoint-1/trainer_state.json")
    [logged] = json.loads(state.read_text())["log_history"]
    assert abs(logged["rollout_correction/kl"]) < oracle.TOLERANCE

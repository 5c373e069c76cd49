"""`--rollout_backend` and the plugin file, without ms-swift. The suite `ms-swift-training` has the real one."""

import json
import os
from pathlib import Path

import pytest

import patches
from swiftlite import UnsupportedError
from swiftlite.integrations.ms_swift import PLUGIN, install
from swiftlite.integrations.ms_swift.settings import RolloutSettings, check_arguments
from swiftlite.templates.plugins import registers_dataset
from tests.cli.test_doctor import pretend_installed, report


@pytest.fixture
def handed(swift, monkeypatch):
    """The arguments with which ms-swift would be started, or our error."""
    Path("ms_swift-4.6.0.dist-info").mkdir()
    Path("ms_swift-4.6.0.dist-info/METADATA").write_text("Name: ms-swift\nVersion: 4.6.0\n")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(os, "environ", dict(os.environ))
    started = []
    monkeypatch.setattr(os, "execv", lambda program, command: started.extend(command[4:]) or 0)
    return lambda *arguments: swift(*arguments).status or started


def test_without_the_flag_nothing_changes(handed):
    Path("a.yaml").write_text("# rollout_backend: native\nrollout_importance_sampling_mode: token_mask\n")
    arguments = ["rlhf", "a.yaml", "--use_vllm", "true", "--rollout_importance_sampling_mode", "token_mask"]
    assert handed(*arguments) == arguments


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_key_is_found_wherever_it_stands_in_a_file(handed, name):
    Path(name).write_text('{"dataset": "rows.jsonl#8", "rollout_backend": "native"}')
    assert "a flag of rlhf and sample" in handed("sft", name)


def test_file_that_cannot_be_read_is_left_to_ms_swift(handed):
    assert handed("sft", "missing.yaml") == ["sft", "missing.yaml"]


def test_flags_become_variables_and_the_plugin_joins_the_users(handed):
    ours = ["--rollout-backend=transformers", "--rollout_options", json.dumps(options := {"max_model_len": 64})]
    theirs = ["--top_k", "-1", "--system", "Be brief.", "--external_plugins", "c.py"]
    arguments = handed("rlhf", "--custom_register_path", "a.py", "b.py", *theirs[:2], *ours, *theirs[2:])
    assert arguments == ["rlhf", *theirs, "--custom_register_path", "a.py", "b.py", str(PLUGIN)]
    assert RolloutSettings.read() == RolloutSettings("transformers", options, None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("rlhf --rollout_backend native --use_vllm true", "drop one of them"),
        ("rlhf --use_vllm --rollout_backend native", "drop one of them"),
        ("rlhf --rollout_backend native --vllm_mode colocate", "--vllm_mode colocate does not go with"),
        ("rlhf --rollout_backend native --vllm_server_host 127.0.0.1", "drop it"),
        ("rlhf --rollout_backend native --vllm_server_base_url http://127.0.0.1:1", "drop it"),
        ("rlhf --rollout_backend natif", "--rollout_backend must be one of"),
        ("rlhf --rollout_backend", "expected one argument"),
        ("rlhf --rollout_backend remote", "go together"),
        ("sample --rollout_backend native --rollout_url http://127.0.0.1:1", "go together"),
        ("rlhf --rollout_options [1]", "a JSON object"),
        ('rlhf --rollout_options {"backend":"vllm"}', "cannot set backend"),
        ("sft --rollout_backend native", "a flag of rlhf and sample"),
    ],
)
def test_mistakes_are_named_before_ms_swift_starts(handed, arguments, cause):
    assert cause in handed(*arguments.split())


@pytest.mark.parametrize(
    "given",
    [{"rlhf_type": "dpo"}, {"sampler_engine": "vllm"}, {"structured_outputs_regex": "a+"}, {"use_ray": True}],
)
def test_arguments_that_would_be_ignored_are_refused(given):
    check_arguments({"rlhf_type": "gkd", "sampler_engine": "transformers", "engine_kwargs": {}, "use_ray": False})
    with pytest.raises(ValueError, match=f"--{next(iter(given))}"):
        check_arguments(given)


def test_plugin_command_names_a_file_that_a_checkpoint_may_name(swift):
    assert registers_dataset(Path(swift("plugin").out.strip())) is False


def test_old_release_is_refused(monkeypatch):
    pretend_installed(monkeypatch, "ms-swift", "3.12.0")
    with pytest.raises(UnsupportedError, match=r"this Python has 3\.12\.0"):
        install()


def test_untested_release_gets_a_warning_and_a_missing_method_an_error(monkeypatch, caplog):
    pretend_installed(monkeypatch, "ms-swift", "4.9.0")
    monkeypatch.setattr(patches.ms_swift, "hooks", patches.ms_swift.Hooks())
    with pytest.raises(patches.PatchError, match="SwiftPipeline"):
        install()
    assert "this is 4.9.0" in caplog.text


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        ("from swiftlite.cli import main", "`swift` is swiftlite's"),
        ("from swift.cli.main import cli_main", "`swift` is ms-swift's"),
        ("exec swift-driver", "`swift` is another program's"),
        (None, "No `swift` is on the path"),
    ],
)
def test_doctor_says_whose_swift_is_on_the_path(tmp_path, monkeypatch, script, verdict):
    monkeypatch.setattr("swiftlite.cli.doctor.backend_names", list)
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "swift").write_text(script)
        (tmp_path / "swift").chmod(0o755)
    assert verdict in report()

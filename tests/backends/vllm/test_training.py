"""Real vLLM in a training loop, in one process and on two ranks."""

from examples import grpo


def test_colocated_with_fsdp2_on_two_ranks(torchrun):
    status, output = torchrun("--module", "tests.backends.vllm.ranks")
    assert status == 0, output


def test_grpo_example_trains(checkpoint, monkeypatch, capsys):
    monkeypatch.setattr(grpo, "reward", lambda text, *_: float(len(text)))  # a random model never gets a sum right
    grpo.main(["--backend", "vllm", "--model", checkpoint, "--steps", "3"])
    steps = [line.split() for line in capsys.readouterr().out.split("\n")[-4:-1]]
    assert [step[0] for step in steps] == ["1", "2", "3"]
    assert max(float(step[4]) for step in steps) < grpo.MAX_GAP

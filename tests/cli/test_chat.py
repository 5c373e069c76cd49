"""The chat, through a real terminal and through a pipe."""

import os

import pexpect
import pytest

from swiftlite import RequestConfig
from tests.support.engines import PATIENCE
from tests.support.files import chat, records
from tests.support.programs import SWIFT

LEFT, UP = "\x1b[D", "\x1b[A"


@pytest.mark.usefixtures("swift")
def test_conversation_at_a_terminal(checkpoint, load):
    """A random model never ends an answer, so each one streams until Ctrl-C."""
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    arguments = ["infer", "--model", checkpoint, "--result_path", "out.jsonl"]
    engine = load(checkpoint, dtype="auto")

    def send(keys, end="\r"):
        terminal.expect("<<<")
        terminal.send(keys + end)
        terminal.expect_exact("\x1b[?2004l")  # the editor has let go of the terminal

    def ask(keys, *earlier, system=None):
        """`earlier` ends with the text that the keys should come to."""
        messages = chat(*earlier, system=system)
        [response] = engine.infer([{"messages": messages}], RequestConfig(max_tokens=4))
        start = response.choices[0].message.content.rstrip("\ufffd")
        send(keys)
        terminal.expect_exact(start.replace("\n", "\r\n"))
        terminal.sendintr()
        terminal.expect_exact("\x1b[?2004h")  # and has taken it again
        record = records()[-1]
        assert (record["messages"][:-1], record["finish_reason"]) == (messages, "abort")
        assert record["response"].startswith(start)
        return record["response"]

    with pexpect.spawn(str(SWIFT), arguments, env=environment, encoding="utf-8", timeout=PATIENCE) as terminal:
        first = ask(f"Helo{LEFT}l", "Hello")
        ask(UP, "Hello", first, "Hello")
        send("clear")
        send("half a thought", end="\x03")
        ask("Again", "Again")
        send("reset-system")
        send("Be brief.")
        ask("\x1b[200~Pasted\rlines\x1b[201~", "Pasted\nlines", system="Be brief.")
        send("reset-system")
        send("default-system")
        send("multi-line")
        ask("One\rtwo#", "One\ntwo")
        send("single-line#")
        send("\x1b[200~" + "a " * 5000 + "\x1b[201~")
        terminal.expect("error: the prompt has")
        send("EXIT")
        terminal.expect(pexpect.EOF)
        assert "Traceback" not in terminal.before
    assert (terminal.exitstatus, len(records())) == (0, 5)


@pytest.mark.parametrize("stream", ["true", "false"])
def test_piped_prompt_gives_the_answer_alone(swift, checkpoint, load, stream):
    outcome = swift("infer", "--model", checkpoint, "--max_new_tokens", 5, "--stream", stream, stdin=b"exit\r\nnow\n")
    [response] = load(checkpoint, dtype="auto").infer(["exit\nnow"], RequestConfig(max_tokens=5))
    assert (outcome.status, outcome.out) == (0, response.choices[0].message.content + "\n")

"""Compiles a long grammar in a child process first, which runs this file.

llguidance cannot be interrupted, and a long chain of rules or references overflows its stack, which ends the process.
"""

import json
import re
import signal
import subprocess
import sys
import threading
from functools import lru_cache

CPU_SECONDS = 2.0
_SHORT = 4096  # characters, which are too few for either danger
_STACK_BYTES = 1 << 20  # less than any thread of ours has
_WALL_SECONDS = 60


@lru_cache(64)
def why_unsafe(lark: str, vocab_size: int) -> str | None:
    """A grammar that is merely invalid is safe: compiling it says what is wrong."""
    if len(lark) <= _SHORT:
        return None
    task = json.dumps([[*map(str, sys.path)], lark, vocab_size, CPU_SECONDS])
    try:
        child = subprocess.run(
            [sys.executable, "-I", "-S", __file__], input=task, capture_output=True, text=True, timeout=_WALL_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it takes more than {_WALL_SECONDS} seconds"
    if child.returncode > 0:
        return f"the process that tries it has failed: {child.stderr.strip()[-300:]}"
    if child.returncode == -signal.SIGPROF:
        return f"it takes more than {CPU_SECONDS:g} seconds of CPU time"
    return "its rules or references are nested too deeply" if child.returncode else None


class _StandIn:
    """A tokenizer of single bytes, with every special token that the grammar may name."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self, lark: str, vocab_size: int) -> None:
        names = dict.fromkeys(["<eos>", *re.findall(r"<[^<>\s]{1,100}>", lark)])
        self.tokens = [bytes([byte]) for byte in range(256)] + [name.encode() for name in names]
        self.special_token_ids = [*range(256, len(self.tokens))]
        self.tokens += [b""] * (vocab_size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return [*text]


def _main() -> None:
    import resource

    sys.path[:], lark, vocab_size, seconds = json.load(sys.stdin)
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

    tokenizer = LLTokenizer(TokenizerWrapper(_StandIn(lark, vocab_size)))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    threading.stack_size(_STACK_BYTES)
    compiling = threading.Thread(target=lambda: LLMatcher(tokenizer, lark, log_level=0).compute_bitmask())
    compiling.start()
    compiling.join()


if __name__ == "__main__":
    _main()

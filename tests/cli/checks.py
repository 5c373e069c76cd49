"""What several of the commands' tests assert."""

import pytest

from tests.support import models, oracle
from tests.support.files import chat, records


def assert_written_by(model, path="out.jsonl", system=None):
    """For a job with `--logprobs true`."""
    for record in records(path):
        messages = chat(record["messages"][-2]["content"], system=system)
        prompt = models.encode(
            models.smol_tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        )
        for sample in record.get("samples", [record]):
            tokens = sample["logprobs"]["content"]
            expected = oracle.logprobs(model, prompt, [token["token_id"] for token in tokens]).tolist()
            assert [token["logprob"] for token in tokens] == pytest.approx(expected, abs=oracle.TOLERANCE)

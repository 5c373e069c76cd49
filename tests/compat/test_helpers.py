"""The helpers for a script that calls `model.generate` itself."""

import pytest
import torch
from transformers import GenerationConfig, LogitsProcessorList

from swiftlite import UnsupportedError
from swiftlite.compat import (
    InferStreamer,
    LogitsStreamer,
    RequestConfig,
    TokensIteratorStreamer,
    get_template,
    prepare_generation_config,
)
from tests.support import models, oracle


def test_generate_streams_its_ids_and_logits(reference, threads):
    prompt, tokens, logits = models.random_ids(9), TokensIteratorStreamer(), LogitsStreamer()
    config = prepare_generation_config(reference.generation_config, RequestConfig(5, 0), models.smol_tokenizer())
    options = {"generation_config": config, "streamer": tokens, "logits_processor": LogitsProcessorList([logits])}
    generated = threads.submit(reference.generate, torch.tensor([prompt]), **options)
    first, *steps = tokens
    answer = [step.item() for step in steps]
    assert (first.tolist(), len(answer), list(tokens)) == ([prompt], 5, [])
    assert generated.result().tolist() == [prompt + answer]
    streamed = torch.cat([logits.queue.get_nowait() for _ in answer])
    torch.testing.assert_close(streamed, oracle.logits(reference, prompt, answer), atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.parametrize(("options", "kept"), [({}, "<repo_name>"), ({"skip_special_tokens": True}, "")])
def test_text_comes_in_whole_characters(options, kept):
    ids = models.encode("你好 🙂<repo_name>\n  then<|im_end|>")
    streamer = InferStreamer(get_template(models.smol_tokenizer()), **options)
    pieces = [streamer.get_printable_text(ids[:end], end == len(ids)) for end in range(len(ids) + 1)]
    assert "".join(pieces) == f"你好 🙂{kept}\n  then"
    assert pieces[-2] == " then"


def test_options_that_would_do_nothing_are_named():
    tokenizer = models.smol_tokenizer()
    with pytest.raises(UnsupportedError, match="clean_up_tokenization_spaces"):
        InferStreamer(get_template(tokenizer), clean_up_tokenization_spaces=True)
    for name in ("seed", "presence_penalty"):
        with pytest.raises(UnsupportedError, match=name):
            prepare_generation_config(GenerationConfig(), RequestConfig(**{name: 1}), tokenizer)

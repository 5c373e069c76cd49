"""Names that swiftlite does not reproduce, against ms-swift's template as its own loader sets it up."""

from functools import cache

import pytest
import torch
from swift.model import get_processor
from swift.template import get_template

from infer_engines.errors import InvalidRequestError, UnsupportedError
from swiftlite import RequestConfig
from swiftlite.server.models import Model
from swiftlite.templates.encoded import request_from
from swiftlite.templates.prompting import Prompting
from tests.backends.ms_swift.test_templates import CHATS, TOOL_CHATS, TOOLS
from tests.backends.ms_swift_training.qwen import save_qwen
from tests.support import models, servers, vision
from tests.support.files import chat


@cache
def tokenizer():
    return get_processor(models.SMOL, model_type="llama")


def prompting(name, **flags):
    return Prompting(name, **flags).with_tokenizer(tokenizer())


@pytest.mark.parametrize("name", ["qwen3_5", "glm4", "gpt_oss", "mistral_nemo"])
@pytest.mark.parametrize("flags", [{}, {"enable_thinking": True, "agent_template": "qwen3_coder"}])
def test_prompts_and_answers_are_ms_swifts(name, flags):
    system = "Mine." if flags else None
    ours, theirs = (
        prompting(name, system=system, **flags),
        get_template(tokenizer(), system, template_type=name, **flags),
    )
    rows = [{"messages": CHATS[kind]} for kind in ("one turn", "system and history", "parts")]
    rows += [{"messages": next(iter(TOOL_CHATS.values())), "tools": TOOLS}] if flags else []
    for row in rows:
        assert ours.request(**row).token_ids == theirs.encode(row)["input_ids"]
    assert ours.answer("\nIt is 4.") == theirs.decode_generate_ids(tokenizer().encode("\nIt is 4."))
    config = ours.config(RequestConfig())
    assert {word for word in theirs.template_meta.stop_words if isinstance(word, str)} <= set(config.stop)
    assert not config.skip_special_tokens


def test_server_answers_with_its_special_tokens_and_without_its_stop_word(load):
    ours = Prompting("glm4").with_tokenizer(models.smol_tokenizer())
    [last] = ours.request(chat("Hi")).token_ids[-1:]
    engine = load(models.scripted([last, *models.encode(" yes<|im_start|>"), models.EOS]))
    with servers.served(engine, base=Model("tiny", ours)) as server:
        reply = server.post("/v1/chat/completions", {"messages": chat("Hi"), "temperature": 0, "max_tokens": 9})
    assert reply.json()["choices"][0]["message"]["content"] == " yes<|im_start|>"


def test_unknown_name_and_bad_chat_are_refused():
    with pytest.raises(UnsupportedError, match="the installed ms-swift has none of that name"):
        Prompting("glm44")
    with pytest.raises(InvalidRequestError, match="'glm4' refused the prompt"):
        prompting("glm4").request([{"role": "critic", "content": "Hi"}])


def test_without_vision_no_file_that_a_prompt_names_is_read():
    """As on a server, which decides only later which images it admits."""
    vision.picture().save("a.png")
    qwen = prompting("qwen3_5")
    assert "<img>a.png</img>" in tokenizer().decode(qwen.request(chat("<img>a.png</img>")).token_ids)
    for kind, cause in [("image", "takes no images here"), ("video", "content parts other than")]:
        with pytest.raises(UnsupportedError, match=cause):
            qwen.request([{"role": "user", "content": [{"type": kind, kind: "a.png"}]}])


def test_inputs_that_the_engine_would_not_give_the_model_are_refused(load):
    """Without ms-swift's bounds, the engine's processor shrinks the larger image again."""
    engine = load(folder := save_qwen("qwen2_vl", "base"))
    template = get_template(get_processor(folder, model_type="qwen2_vl"), template_type="qwen2_vl")

    def encoded(size):
        return template.encode({"messages": chat("<image>"), "images": [vision.picture(0, size)]}, True)

    small = encoded((60, 80))
    assert request_from(small, engine.vision).token_ids == small["input_ids"]
    for changed in ({"pixel_values": small["pixel_values"] + 1e-6}, {"cross_images": torch.ones(1)}):
        with pytest.raises(UnsupportedError, match=f"another {next(iter(changed))}"):
            request_from(small | changed, engine.vision)
    with pytest.raises(UnsupportedError, match="another number of tokens"):
        request_from(encoded((300, 300)), engine.vision)

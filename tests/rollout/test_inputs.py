"""A dataset's column that was meant for the model reaches it or is refused."""

import numpy as np
import pytest

from swiftlite import InvalidRequestError, rollout
from swiftlite.rollout.inputs import without_other_columns
from tests.support import models
from tests.support.engines import rollout as config

CHAT = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        *((name, ["a.mp4"], "text and images") for name in ("videos", "Video", "audios", "audio_url", "video_path")),
        ("audio", np.zeros(4), "text and images"),
        *((name, ["a.png"], "'images'") for name in ("Image", "imgs", "image_url", "imagePaths", "image_1", "imgaes")),
        *((name, TOOLS, "'tools'") for name in ("tool", "tols", "toosl", "Tools", "functions", "tool_schemas")),
        ("toools", '[{"name": "tide"}]', "'tools'"),
        ("chat_template_kwarg", {"enable_thinking": False}, "'chat_template_kwargs'"),
        ("enable_thinking", False, "'chat_template_kwargs'"),
        ("multimodal_data", {"image": "a.png"}, "'multi_modal_data'"),
        ("system_prompt", "Be brief.", "the chat"),
        ("history", [["Hi", "Hello"]], "the chat"),
        ("sampling_params", {"temperature": 0}, "RequestConfig"),
    ],
)
def test_column_for_the_model_is_refused(name, value, advice):
    with pytest.raises(InvalidRequestError, match=f"column '{name}'.*{advice}"):
        without_other_columns({"prompt": CHAT, name: value})


def test_ordinary_and_empty_columns_pass():
    row = {"answer": TOOLS, "tool_calls": TOOLS, "tool": "tide", "tolls": [1, 2], "ages": [3], "image_id": 7, 0: 1}
    row |= {"video_id": "a", "seed": 1, "temperature": 21, "message": "Fix it", "history": "e4 e5", "prompt_id": 3}
    row |= {"videos": [], "audio": None, "system": "", "question_id": 1, "request": "Help", "imagery": "Dark"}
    assert without_other_columns({"prompt": CHAT, **row}) == {"messages": CHAT}


def test_column_that_repeats_what_the_model_gets_passes():
    given = {"messages": [{"role": "system", "content": "Be brief."}, *CHAT], "images": ["a.png"], "tools": TOOLS}
    assert without_other_columns(given | {"system": "Be brief.", "image_path": "a.png", "functions": TOOLS}) == given


def test_image_is_never_dropped():
    for columns in ({"image": "a.png", "images": []}, {"image": ["a.png"]}):
        assert without_other_columns({"prompt": CHAT, **columns})["images"] == ["a.png"]
    with pytest.raises(InvalidRequestError, match="'image' and 'images'"):
        without_other_columns({"prompt": CHAT, "image": "a.png", "images": ["b.png"]})


def test_episodes_and_streams_refuse(load):
    engine, rows = load(models.small()), [{"prompt": CHAT, "videos": ["a.mp4"]}]
    with pytest.raises(InvalidRequestError, match="column 'videos'"):
        next(rollout.stream_batches(engine, rows, config(), groups=1))
    with pytest.raises(InvalidRequestError, match="column 'videos'"):
        rollout.run_episodes(engine, rows, object, config(), max_turns=1)

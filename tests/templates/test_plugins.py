"""What can be told of a plugin from its source."""

import pytest

from swiftlite.templates.plugins import OpaquePluginError, registers_dataset

REWARD = """
import os, re
from typing import List
from swift.rewards import ORM, orms
from swift.utils import get_logger
import helpers

logger, ANSWER = get_logger(), re.compile("|".join(["a", "b"]))

class Accuracy(ORM):
    LIMITS = {"seconds": int(os.getenv("LIMIT", "5"))}

    def __init__(self):
        import some_sandbox

    @staticmethod
    def __call__(completions, **kwargs) -> List[float]:
        return [float(helpers.judge(text)) for text in completions]

orms["accuracy"] = Accuracy
if __name__ == "__main__":
    Accuracy()(["a"])
"""
DATASET = """
from swift.dataset import DatasetMeta, ResponsePreprocessor, register_dataset

class Rows(ResponsePreprocessor):
    def __init__(self, prefix):
        super().__init__()
        self.prefix = prefix

    def preprocess(self, row):
        row["query"] = self.prefix + row["query"]
        return super().preprocess(row)

register_dataset(DatasetMeta(dataset_path="a.jsonl", preprocess_func=Rows("Q: ")))
"""
PATCH = "import transformers\ntransformers.LlamaModel.forward = None\n"


@pytest.fixture
def read(tmp_path):
    def read(source, helpers="def judge(text): ..."):
        (tmp_path / "helpers.py").write_text(helpers)
        (tmp_path / "plugin.py").write_text(source)
        return registers_dataset(tmp_path / "plugin.py")

    return read


def test_rewards_and_datasets_are_told_apart(read):
    assert [read(REWARD), read(DATASET), read(REWARD, helpers=DATASET)] == [False, True, True]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("from swift.template import register_template\nregister_template(1)", "line 2 .* `register_template`"),
        ("import swift\nswift.agent_template_map['hermes'] = 1", "agent_template_map"),
        ("from swift.model import MODEL_MAPPING as orms\norms['llama'] = 1", "orms"),
        ("from swift.rewards import orms\nfrom swift import tuners_map\norms = tuners_map\norms['a'] = 1", "line 4"),
        ("from swift import tuners_map\ntuners_map |= {}", "line 2"),
        ("import os\nos.environ['MAX_PIXELS'] = '1'", "os.environ"),
        (PATCH, "LlamaModel.forward"),
        ("import transformers\ndef patch():\n    transformers.a = 1\npatch()", "line 3"),
        ("import torch\nclass A:\n    def __init__(self):\n        torch.a = 1\nclass B(A): ...\nB()", "line 4"),
        ("import torch\nclass A:\n    b = setattr(torch, 'a', 1)", "setattr"),
        ("import torch\n@torch.library.impl('a')\ndef b(): ...", "torch.library.impl"),
        ("def a(b=exec('')): ...", "exec"),
        ("(lambda: exec(''))()", "lambda"),
        ("from swift import tuners_map\nW = {}\nW = tuners_map\nW['a'] = 1", "line 4"),
        ("from swift import tuners_map\nW = {'a': tuners_map}\nW['a']['b'] = 1", "line 3"),
        ("from swift import tuners_map\nW = {'a': tuners_map}\nW.get('a').clear()", "line 3"),
        ("open('config.json', mode='w')", "open"),
        ("import unsloth", "import unsloth"),
        ("from swift import *", "import"),
        ("def (", "cannot be read"),
    ],
)
def test_anything_else_is_named(read, source, cause):
    with pytest.raises(OpaquePluginError, match=cause):
        read(source)


def test_a_file_beside_it_is_read_too(read):
    with pytest.raises(OpaquePluginError, match=r"line 2 of .*helpers\.py"):
        read(REWARD, helpers=PATCH)


@pytest.mark.parametrize(
    "source",
    [
        "from swift.utils import get_logger\nlogger = get_logger()\nlogger.info('loaded')",
        "import logging\nlogger = logging.getLogger(__name__)\nlogger.setLevel(logging.INFO)",
        "import warnings\nwarnings.filterwarnings('ignore')",
        "W = {}\nW['a'] = 1\nL: list = []\nL.append(' A'.strip().lower())",
        "import json\nW = json.load(open('a.json'))\nwith open('a.txt', 'r') as file:\n    T = file.read().strip()",
        "import peft, wandb",
    ],
)
def test_what_touches_only_its_own_objects_passes(read, source):
    assert read(source) is False

import inspect
import json
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import xllm_export

# Those of xLLM's keywords that the tests use, with its defaults.
KEYWORDS = {
    "task": "generate",
    "devices": "npu:0",
    "draft_model": "",
    "draft_devices": "npu:0",
    "limit_image_per_prompt": 8,
    "block_size": 128,
    "max_cache_size": 0,
    "max_memory_utilization": 0.8,
    "enable_prefix_cache": True,
    "max_tokens_per_batch": 10240,
    "max_seqs_per_batch": 1024,
    "max_tokens_per_chunk_for_prefill": -1,
    "num_speculative_tokens": 0,
    "enable_chunked_prefill": True,
    "nnodes": 1,
    "dp_size": 1,
    "ep_size": 1,
    "enable_sleep_mode": False,
}


class LLM:
    __signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in KEYWORDS.items()]
    )

    def __init__(self, model, **keywords):
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(0))
        settings = KEYWORDS | self.__signature__.bind(**keywords).arguments
        options = SimpleNamespace(model_path=model, draft_model_path=settings.pop("draft_model"), **settings)
        kind = xllm_export.get_model_backend(json.loads(Path(model, "config.json").read_text())["model_type"])
        self.master = {"llm": xllm_export.LLMMaster, "vlm": xllm_export.VLMMaster}[kind](options)

    def finish(self):
        for process in psutil.Process().children(recursive=True):
            process.terminate()
        os.kill(os.getpid(), signal.SIGTERM)

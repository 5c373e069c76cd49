"""The sampling controls: where they start, and the settings that they come to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gradio as gr

from infer_engines.generation_config import resolve
from infer_engines.requests import RequestConfig
from swiftlite.batch.batch_runner import BatchRunner

# The lowest value, the highest and the step. A range grows to take in its starting value.
_SLIDERS = {
    "temperature": (0, 2, 0.01),
    "top_p": (0.01, 1, 0.01),
    "top_k": (0, 200, 1),
    "min_p": (0, 1, 0.01),
    "repetition_penalty": (1, 2, 0.01),
}


class Controls:
    def __init__(self, runner: BatchRunner) -> None:
        engine, self._config = runner.engine, runner.config
        in_effect = resolve(self._config, engine.generation_config, engine.tokenizer)
        # Greedy decoding turns the filters off, and these are the ones that a higher temperature would bring.
        sampling = resolve(replace(self._config, temperature=1.0), engine.generation_config, engine.tokenizer)
        self._starts: dict[str, Any] = {name: getattr(sampling, name) for name in _SLIDERS}
        self._starts |= {
            "temperature": in_effect.temperature,
            "max_tokens": in_effect.max_tokens or engine.max_model_len,
        }
        self._ranges = _SLIDERS | {"max_tokens": (1, engine.max_model_len, 1)}

    def draw(self) -> list[gr.Slider]:
        sliders = []
        for name, (low, high, step) in self._ranges.items():
            start, label = self._starts[name], name.replace("max_tokens", "max_new_tokens")
            sliders.append(gr.Slider(min(low, start), max(high, start), start, step=step, label=label, elem_id=label))
        return sliders

    def config(self, values: Sequence[Any]) -> RequestConfig:
        """A control that was left alone sets nothing, so the answer is that of `swift infer`."""
        given = dict(zip(self._ranges, values, strict=True))
        return replace(self._config, **{name: value for name, value in given.items() if value != self._starts[name]})

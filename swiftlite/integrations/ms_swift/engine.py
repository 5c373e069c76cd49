"""One of ms-swift's engines over one of ours: its template makes the prompt's ids, and reads the answer's."""

import copy
import sys
from dataclasses import asdict
from typing import Any

from swift.infer_engine import InferEngine as SwiftEngine
from swift.infer_engine.protocol import ChatCompletionResponse, ChatCompletionResponseChoice, ChatMessage

from infer_engines.errors import EngineError, InvalidRequestError, UnsupportedError
from infer_engines.images.resizing import Resizing
from infer_engines.protocol import InferEngine
from infer_engines.requests import AdapterRequest, RequestConfig
from infer_engines.responses import InferResponse
from swiftlite.rollout.inputs import vision_of
from swiftlite.templates.encoded import request_from
from swiftlite.templates.image_sizes import QWEN_PATCH_SIZES

_SAME_NAMES = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "n", "num_beams", "top_logprobs"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


class TemplateEngine(SwiftEngine):  # type: ignore[misc]
    strict = True  # otherwise a request that cannot be answered gives an exception in the list

    def __init__(self, template: Any) -> None:
        super().__init__(copy.copy(template))
        self.template.set_mode("transformers")

    async def infer_async(self, *arguments: Any, **options: Any) -> Any:
        raise UnsupportedError("inside ms-swift, swiftlite's engine answers whole batches: call infer")

    def engine_processor(self) -> Any:
        """ms-swift gives Qwen's images their final size, and then turns off the processor's own resizing."""
        if self.config.model_type not in QWEN_PATCH_SIZES or not hasattr(self.processor, "image_processor"):
            return self.processor
        processor = copy.copy(self.processor)
        images = processor.image_processor = copy.copy(processor.image_processor)
        Resizing(token_side=images.patch_size * images.merge_size, max_tokens=sys.maxsize).set_on(processor)
        return processor

    def settings_of(self, config: Any) -> dict[str, Any]:
        """The fields of our `RequestConfig`, from ms-swift's."""
        for name in ("stream", "prompt_logprobs", "structured_outputs_regex"):
            if getattr(config, name):
                raise UnsupportedError(f"inside ms-swift, swiftlite's engine takes no {name}")
        stop = self._get_stop_words([*config.stop, *self.template.template_meta.stop_words])
        settings = {name: getattr(config, name) for name in _SAME_NAMES}
        # A stop word may hold a special token.
        return settings | {"stop": [word for word in stop if word], "skip_special_tokens": False}

    def answer(
        self, engine: InferEngine, requests: list[Any], config: RequestConfig, adapter: AdapterRequest | None = None
    ) -> list[Any]:
        if not requests:  # a rank whose episodes have all ended
            return []
        prompts, failures = self._batch_encode(requests, strict=self.strict)
        responses = engine.infer(
            [request_from(prompt, vision_of(engine)) for prompt in prompts],
            config,
            adapter_request=adapter,
            use_tqdm=False,
            return_exceptions=not self.strict,
        )
        answers = [self._converted(*pair) for pair in zip(responses, prompts, strict=True)]
        return list(self._add_error_list(answers, failures))

    def _converted(self, response: InferResponse | Exception, prompt: dict[str, Any]) -> Any:
        if isinstance(response, InvalidRequestError):  # the fault of this row alone
            return response
        if isinstance(response, Exception):
            raise response
        inputs, choices = prompt["template_inputs"], []
        for choice in response.choices:
            if choice.finish_reason == "abort":
                raise EngineError("the rollout was aborted, and ms-swift would take its unfinished answers")
            text = self.template.decode_generate_ids(choice.token_ids, template_inputs=inputs)
            message = ChatMessage("assistant", text, tool_calls=self._get_toolcall(text, inputs))
            logprobs = choice.logprobs and {"content": [asdict(token) for token in choice.logprobs.content]}
            choices.append(
                ChatCompletionResponseChoice(choice.index, message, choice.finish_reason, logprobs, choice.token_ids)
            )
        sizes = [image.size for image in inputs.images if hasattr(image, "size")]
        return ChatCompletionResponse(
            model=self.model_name,
            choices=choices,
            usage=self._get_usage_info(response.usage.prompt_tokens, response.usage.completion_tokens),
            prompt_token_ids=response.prompt_token_ids,
            images_size=sizes if len(sizes) == len(inputs.images) else None,
        )

"""Continues an aborted answer from its ids, as if it had not been interrupted."""

from dataclasses import replace

from infer_engines.engine.input_processor import why_not_resumable
from infer_engines.engine.output_processor import hidden_ids
from infer_engines.generation_config import resolve
from infer_engines.protocol import InferEngine
from infer_engines.requests import InferRequest, RequestConfig
from infer_engines.responses import Choice
from infer_engines.streamer import TokenStreamer
from infer_engines.tokenization.vocabulary import Vocabulary
from swiftlite.rollout.batches import Row


class Resumer:
    def __init__(self, engine: InferEngine, config: RequestConfig) -> None:
        self._config = config
        self._vocabulary = Vocabulary(engine.tokenizer)
        self._decoding = decoding = resolve(config, engine.generation_config, engine.tokenizer)
        is_encoder_decoder = getattr(engine.generation_config, "decoder_start_token_id", None) is not None
        self.obstacle = why_not_resumable(decoding, engine.capabilities, is_encoder_decoder)

    def rest_of(self, row: Row) -> tuple[InferRequest, RequestConfig]:
        decoding, done = self._decoding, len(row.completion_ids)
        config = replace(self._config, n=1, _written=done)
        if decoding.min_tokens:
            config = replace(config, min_tokens=max(decoding.min_tokens - done, 0))
        if decoding.max_tokens:
            config = replace(config, max_tokens=decoding.max_tokens - done)
        return InferRequest(token_ids=row.prompt_ids + row.completion_ids, images=row.images), config

    def extend(self, row: Row, choice: Choice, prompt: InferRequest) -> None:
        """Decodes the whole answer again, since a character or a stop string may lie across the interruption."""
        row.add_sampled(choice)
        decoding, options = self._decoding, prompt.chat_template_kwargs or {}
        streamer = TokenStreamer(
            self._vocabulary,
            decoding.stop,
            hidden_ids=hidden_ids(decoding, self._vocabulary),
            continues_text=prompt.messages is None or bool(options.get("continue_final_message")),
            includes_stop=decoding.include_stop_str_in_output,
        )
        min_tokens = max(decoding.min_tokens, decoding.min_length - len(row.prompt_ids))
        texts = []
        for length, token_id in enumerate(row.completion_ids, 1):
            texts.append(streamer.push(token_id, may_stop=length > min_tokens))
            if streamer.stopped:
                row.truncate(length)
                row.finish_reason = "stop"
                break
        row.text = "".join(texts) + streamer.flush()

"""An engine samples only ids that its tokenizer has, whereas `generate` needs no tokenizer and may sample any id."""

import copy
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast, ProcessorMixin

from infer_engines.errors import InvalidRequestError
from infer_engines.models.loading import load_tokenizer
from infer_engines.models.processors import load_processor
from infer_engines.models.spec import ModelRequest


def tokenizer_for_all_ids(model: Any, engine_options: Mapping[str, Any]) -> Any:
    """The one that `load_engine` would take, with a token for each id that it lacks, such as those of added tokens."""
    given, trusted = engine_options.get("tokenizer"), engine_options.get("trust_remote_code", False)
    request = ModelRequest(model, given, "auto", "auto", None, None, trusted)
    vocab_size = model.config.get_text_config().vocab_size
    try:
        tokenizer = load_tokenizer(request, [model.name_or_path])
    except InvalidRequestError:
        if given is not None or engine_options.get("backend", "native") not in ("native", "transformers"):
            raise  # any other backend loads its tokenizer from files
        return _IdsOnly(tokenizer_object=Tokenizer(WordLevel({_name(each): each for each in range(vocab_size)})))
    if (known := len(tokenizer)) >= vocab_size:
        return given or tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens([_name(each) for each in range(known, vocab_size)], special_tokens=True)
    processor = load_processor(request, [model.name_or_path], model.config)
    if not isinstance(processor, ProcessorMixin):
        return tokenizer
    processor = copy.copy(processor)
    processor.tokenizer = tokenizer
    return processor


class _IdsOnly(PreTrainedTokenizerFast):  # type: ignore[misc]
    def encode(self, text: str, **options: Any) -> list[int]:
        if text == "a":  # as an engine starts, it asks for some word to decode other tokens after
            return []
        raise InvalidRequestError(
            "no tokenizer was found for this model, so it takes only ids: pass tokenizer= to attach"
        )


def _name(token_id: int) -> str:
    return f"<|id {token_id}|>"

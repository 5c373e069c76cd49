"""ms-swift's prompt templates, as data."""

from dataclasses import dataclass, replace
from datetime import date


@dataclass(frozen=True, kw_only=True)
class Template:
    start: str = ""  # opens a prompt that has no system text
    start_with_system: str | None  # opens one that has; None puts that text in front of the first query
    query: str  # the user's turn, and the opening of the assistant's
    separator: str  # closes an assistant's turn
    default_system: str | None = None
    adds_special_tokens: bool = False  # those that the tokenizer puts around raw text, such as BOS
    end_of_turn: str | None = None  # None is the tokenizer's EOS
    stop_words: tuple[str, ...] = ()  # unlike `end_of_turn`, these also end raw generation
    agent: str | None = None
    trims_newlines: bool = False  # from both ends of an assistant's turn
    reasons: bool = False  # so earlier turns lose their reasoning
    thinking_prefix: str = ""
    no_thinking_prefix: str = ""

    @property
    def is_hybrid(self) -> bool:
        """Whether its models answer with or without reasoning, as the prompt says."""
        return self.reasons and bool(self.no_thinking_prefix)


RAW = Template(start_with_system="", query="{query}", separator="", adds_special_tokens=True)

_HELPFUL = "You are a helpful assistant."
_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"

_CHATML = Template(
    start_with_system="<|im_start|>system\n{system}<|im_end|>\n",
    query="<|im_start|>user\n{query}<|im_end|>\n<|im_start|>assistant\n",
    separator="<|im_end|>\n",
    end_of_turn="<|im_end|>",
    adds_special_tokens=True,
)
_QWEN = replace(_CHATML, adds_special_tokens=False, stop_words=("<|endoftext|>",), agent="hermes")
_QWEN_THINKING = replace(_QWEN, reasons=True, thinking_prefix="<think>\n")

_LLAMA3_SYSTEM = "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n"
_LLAMA3_DATES = f"Cutting Knowledge Date: December 2023\nToday Date: {date.today():%d %b %Y}\n\n"
_LLAMA3 = Template(
    start="<|begin_of_text|>",
    start_with_system=_LLAMA3_SYSTEM + "{system}<|eot_id|>",
    query=(
        "<|start_header_id|>user<|end_header_id|>\n\n{query}<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
    ),
    separator="<|eot_id|>",
    end_of_turn="<|eot_id|>",
    agent="llama3",
)
_GEMMA = Template(
    start="<bos>",
    start_with_system="<bos><start_of_turn>system\n{system}<end_of_turn>\n",
    query="<start_of_turn>user\n{query}<end_of_turn>\n<start_of_turn>model\n",
    separator="<end_of_turn>\n",
    end_of_turn="<end_of_turn>",
)
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DEEPSEEK = Template(
    start=f"<{_BAR}begin▁of▁sentence{_BAR}>",
    start_with_system=f"<{_BAR}begin▁of▁sentence{_BAR}>{{system}}",
    query=f"<{_BAR}User{_BAR}>{{query}}<{_BAR}Assistant{_BAR}>",
    separator=f"<{_BAR}end▁of▁sentence{_BAR}>",
    end_of_turn=f"<{_BAR}end▁of▁sentence{_BAR}>",
)
_MOONSHOT = Template(
    start_with_system="<|im_system|>system<|im_middle|>{system}<|im_end|>",
    query="<|im_user|>user<|im_middle|>{query}<|im_end|><|im_assistant|>assistant<|im_middle|>",
    separator="<|im_end|>",
    end_of_turn="<|im_end|>",
)

TEMPLATES = {
    "chatml": _CHATML,
    "deepseek_coder": Template(
        start_with_system="{system}",
        query="### Instruction:\n{query}\n### Response:\n",
        separator="\n<|EOT|>\n",
        stop_words=("<|EOT|>",),
        default_system=(
            "You are an AI programming assistant, utilizing the Deepseek Coder model, developed by Deepseek Company, "
            "and you only answer questions related to computer science. For politically sensitive questions, security "
            "and privacy issues, and other non-computer science questions, you will refuse to answer\n"
        ),
    ),
    "deepseek_r1": replace(_DEEPSEEK, reasons=True, thinking_prefix="<think>\n"),
    "deepseek_v2_5": _DEEPSEEK,
    "default": Template(
        start_with_system="{system}\n\n",
        query="### Human:\n{query}\n\n### Assistant:\n",
        separator="\n\n",
        default_system=_HELPFUL,
        adds_special_tokens=True,
    ),
    "dummy": RAW,
    "ernie": Template(
        start="<|begin_of_sentence|>",
        start_with_system="<|begin_of_sentence|>{system}\n",
        query="User: {query}\nAssistant: ",
        separator="<|end_of_sentence|>",
        end_of_turn="</s>",
    ),
    "gemma": _GEMMA,
    "gemma3_text": replace(_GEMMA, start_with_system=None, trims_newlines=True),
    "internlm2": replace(
        _CHATML,
        default_system=(
            "You are an AI assistant whose name is InternLM (书生·浦语).\n"
            "- InternLM (书生·浦语) is a conversational language model that is developed by Shanghai AI Laboratory "
            "(上海人工智能实验室). It is designed to be helpful, honest, and harmless.\n"
            "- InternLM (书生·浦语) can understand and communicate fluently in the language chosen by the user such as "
            "English and 中文."
        ),
    ),
    "kimi_k2": replace(_MOONSHOT, default_system="You are Kimi, an AI assistant created by Moonshot AI."),
    "llama": Template(
        start="<s>[INST] ",
        start_with_system="<s>[INST] <<SYS>>\n{system}\n<</SYS>>\n\n",
        query="{query} [/INST]",
        separator="</s><s>[INST] ",
        end_of_turn="</s>",
        default_system=(
            "You are a helpful, respectful and honest assistant. Always answer as helpfully as possible, while being "
            "safe. Your answers should not include any harmful, unethical, racist, sexist, toxic, dangerous, or "
            "illegal content. Please ensure that your responses are socially unbiased and positive in nature.\n\n"
            "If a question does not make any sense, or is not factually coherent, explain why instead of answering "
            "something not correct. If you don't know the answer to a question, please don't share false information."
        ),
    ),
    "llama3": _LLAMA3,
    "llama3_2": replace(
        _LLAMA3,
        start=_LLAMA3_SYSTEM + _LLAMA3_DATES + "<|eot_id|>",
        start_with_system=_LLAMA3_SYSTEM + _LLAMA3_DATES + "{system}<|eot_id|>",
    ),
    "mimo_rl": replace(_QWEN, default_system="You are MiMo, an AI assistant developed by Xiaomi."),
    "minicpm": Template(
        start="<s>", start_with_system="<s>{system}", query="<用户>{query}<AI>", separator="", end_of_turn="</s>"
    ),
    "minimind": replace(_QWEN, default_system="You are a helpful assistant", agent=None),
    "moonlight": replace(_MOONSHOT, default_system="You are a helpful assistant"),
    "nemotron_h": replace(_QWEN_THINKING, stop_words=("<|im_end|>",)),
    "phi3": Template(
        start_with_system="<|system|>\n{system}<|end|>\n",
        query="<|user|>\n{query}<|end|>\n<|assistant|>\n",
        separator="<|end|>\n",
        end_of_turn="<|end|>",
        adds_special_tokens=True,
    ),
    "phi4": replace(
        _CHATML,
        start_with_system="<|im_start|>system<|im_sep|>{system}<|im_end|>",
        query="<|im_start|>user<|im_sep|>{query}<|im_end|><|im_start|>assistant<|im_sep|>",
        separator="<|im_end|>",
    ),
    "qwen": replace(_QWEN, default_system=_HELPFUL),
    "qwen2_5": replace(_QWEN, default_system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "qwen2_5_math": replace(
        _QWEN, default_system="Please reason step by step, and put your final answer within \\boxed{}."
    ),
    "qwen3": replace(_QWEN, reasons=True, no_thinking_prefix=_EMPTY_THOUGHT),
    "qwen3_coder": replace(_QWEN, agent="qwen3_coder"),
    "qwen3_nothinking": _QWEN,
    "qwen3_thinking": _QWEN_THINKING,
    "qwq": _QWEN_THINKING,
    "qwq_preview": replace(
        _QWEN,
        default_system=(
            "You are a helpful and harmless assistant. You are Qwen developed by Alibaba. "
            "You should think step-by-step."
        ),
    ),
    "yi_coder": replace(_CHATML, default_system=_HELPFUL),
    "zephyr": Template(
        start_with_system="<|system|>\n{system}</s>\n",
        query="<|user|>\n{query}</s>\n<|assistant|>\n",
        separator="</s>\n",
        end_of_turn="</s>",
    ),
}

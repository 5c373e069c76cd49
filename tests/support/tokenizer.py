"""Tokenizers for the tiny models, with SmolLM2's special ids and chat form."""

import json
import shutil
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

CUT_SIZE = 3072
# The default system prompt, and the rarer words that a test needs as one token each.
KEPT_TEXTS = [
    "system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face",
    *("user", "assistant", "Yes", "Hello", "hello", "hel", "lo", " blue", "</answer>.", "\U0001f9a9\u95eb\ufffd"),
]

SIZE = 4096
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def cut_down(name):
    """A model's own BPE tokenizer with its first tokens, those of `KEPT_TEXTS`, and the parts of those.

    With all of them, a tiny model is nearly all embedding, and loading the tokenizer takes longer than most tests.
    """
    text = Path(hf_hub_download(name, "tokenizer.json")).read_text(encoding="utf-8")
    whole, state = Tokenizer.from_str(text), json.loads(text)
    ids, merges = state["model"]["vocab"], {merge.replace(" ", ""): merge for merge in state["model"]["merges"]}
    kept, pending = set(), [token for each in KEPT_TEXTS for token in whole.encode(each).tokens]
    while pending:
        kept.add(token := pending.pop())
        pending += merges.get(token, "").split()
    commonest = [token for token in sorted(ids, key=ids.get) if token not in kept][: CUT_SIZE - len(kept)]
    vocabulary = {token: index for index, token in enumerate(sorted([*commonest, *kept], key=ids.get))}
    state["model"] |= {"vocab": vocabulary, "merges": [merges[token] for token in vocabulary if token in merges]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(json.dumps(state))
        shutil.copy(hf_hub_download(name, "tokenizer_config.json"), folder)
        return AutoTokenizer.from_pretrained(folder)


def stand_in():
    """For a machine that cannot download SmolLM2's. It learns the conformance tests' words, so each is one token."""
    words = [path.read_text() for path in sorted(Path(__file__).parents[1].glob("conformance/test_*.py"))]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(words, trainer)
    merges = [tuple(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
    vocabulary = tokenizer.get_vocab()
    tokenizer.model = models.BPE(vocabulary | {f"\u0120w{n}": n for n in range(len(vocabulary), SIZE)}, merges)
    names = {"bos_token": SPECIAL[1], "eos_token": SPECIAL[2], "pad_token": SPECIAL[2]}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **names)

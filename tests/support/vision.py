"""Tiny random vision-language models with real processors, and the oracle for prompts with images."""

import io
from functools import cache, partial

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.models.auto import image_processing_auto

from infer_engines.models.processors import without_video
from tests.support import oracle

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
KINDS = ("smolvlm", "llava", "qwen2_vl")

_SPECIAL = ["<pad>", "<s>", "</s>", "<image>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_SPECIAL += ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<boi>", "<eoi>", "<soft>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_TEXT = {
    "vocab_size": len(_SPECIAL) + 256,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION |= {"image_size": 32, "patch_size": 8}


def _template(start, marker, *, takes_strings=True):
    string = "{% if message.content is string %}{{ message.content }}{% endif %}" if takes_strings else ""
    parts = (
        f"{{% for part in message.content %}}{{{{ '{marker}' if part.type == 'image' else part.text }}}}{{% endfor %}}"
    )
    turn = f"{{% for message in messages %}}{{{{ message.role }}}}: {string}{parts}</s>\n{{% endfor %}}"
    return start + turn + "{% if add_generation_prompt %}assistant: {% endif %}"


def _tokenizer(*, adds_bos=False, **named):
    """One id for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(_SPECIAL + alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, **names, **({"extra_special_tokens": named} if named else {})
    )


def _image_processor(name, **settings):
    """The one that a saved model is loaded with, since the two resize differently."""
    # Before 0.27, torchvision lacks the filter that some processors resize with.
    stays_on_pil = getattr(image_processing_auto, "DEFAULT_TO_PIL_BACKEND_IMAGE_PROCESSORS", ())
    suffix = "" if transformers.utils.is_torchvision_available() and name not in stays_on_pil else "Pil"
    return getattr(transformers, name + suffix)(**settings)


def _smolvlm():
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    images = _image_processor("Idefics3ImageProcessor", **sizes)
    processor = transformers.Idefics3Processor(images, _tokenizer(), 4, chat_template=_template("<s>", "<image>"))
    parts = {"text_config": {"model_type": "llama", **_TEXT}, "vision_config": _VISION}
    return AutoConfig.for_model("idefics3", **parts, image_token_id=3, scale_factor=2, pad_token_id=0), processor


def _llava(**decoder):
    """As the real one's, its template takes only parts, and leaves the first token to the tokenizer."""
    processor = transformers.LlavaProcessor(
        _image_processor("CLIPImageProcessor", size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
        _tokenizer(adds_bos=True),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_template("", "<image>", takes_strings=False),
    )
    vision = {"model_type": "clip_vision_model", **_VISION}
    text = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **_TEXT, **decoder}
    parts = {"text_config": text, "vision_config": vision}
    return AutoConfig.for_model("llava", **parts, image_token_index=3, image_seq_length=16), processor


def _qwen2_vl(model_type="qwen2_vl"):
    images = _image_processor("Qwen2VLImageProcessor", min_pixels=28 * 28, max_pixels=28 * 28 * 30)
    template = _template("", "<|vision_start|><|image_pad|><|vision_end|>")
    kind = transformers.Qwen2VLProcessor if model_type == "qwen2_vl" else transformers.Qwen2_5_VLProcessor
    if transformers.utils.is_torchvision_available():
        processor = kind(images, _tokenizer(), transformers.Qwen2VLVideoProcessor(), chat_template=template)
    else:
        processor = without_video(kind)(images, _tokenizer(), chat_template=template)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    vision = {"depth": 2, "embed_dim": 64, "hidden_size": 128, "num_heads": 2, "mlp_ratio": 1, "in_chans": 3}
    if model_type == "qwen2_5_vl":
        vision = {"depth": 2, "hidden_size": 64, "out_hidden_size": 128, "num_heads": 2, "intermediate_size": 64}
        vision |= {"window_size": 56, "fullatt_block_indexes": [1]}
    ids = {"vision_start_token_id": 4, "vision_end_token_id": 5, "image_token_id": 6, "video_token_id": 7}
    config = AutoConfig.for_model(
        model_type, text_config=_TEXT | {"rope_parameters": rope}, vision_config=vision, **ids
    )
    return config, processor


def _qwen3_5():
    """A gated delta net and an attention layer."""
    images = _image_processor("Qwen2VLImageProcessor", min_pixels=28 * 28, max_pixels=28 * 28 * 30)
    template, kind = _template("", "<|vision_start|><|image_pad|><|vision_end|>"), transformers.Qwen3VLProcessor
    if transformers.utils.is_torchvision_available():
        processor = kind(images, _tokenizer(), transformers.Qwen3VLVideoProcessor(), chat_template=template)
    else:
        processor = without_video(kind)(images, _tokenizer(), chat_template=template)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
    text = _TEXT | {"rope_parameters": rope, "head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    text |= {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    }
    vision = {"depth": 2, "hidden_size": 64, "out_hidden_size": 128, "num_heads": 2, "intermediate_size": 64}
    vision |= {"patch_size": 14, "num_position_embeddings": 64}
    ids = {"vision_start_token_id": 4, "vision_end_token_id": 5, "image_token_id": 6, "video_token_id": 7}
    return AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision, **ids), processor


def _gemma3():
    """Its image tokens attend to each other in both directions."""
    tokenizer = _tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    images = _image_processor("Gemma3ImageProcessor", size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, _template("<s>", "<boi>"), image_seq_length=4)
    ids = {"boi_token_index": 11, "eoi_token_index": 12, "image_token_index": 13, "mm_tokens_per_image": 4}
    return AutoConfig.for_model("gemma3", text_config=_TEXT | {"head_dim": 32}, vision_config=_VISION, **ids), processor


@cache
def _parts(kind):
    makers = {"smolvlm": _smolvlm, "llava": _llava, "gemma3": _gemma3, "qwen3_5": _qwen3_5}
    makers["llava_moe"] = partial(_llava, model_type="mixtral", architectures=["MixtralForCausalLM"])
    return _qwen2_vl(kind) if kind.startswith("qwen2") else makers[kind]()


def tiny_vlm(kind, seed=0):
    """A model and its processor. The weights are large enough that a wrong image moves the logprobs far past 1e-4."""
    config, processor = _parts(kind)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(type(config).from_dict(config.to_dict())).eval()
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
    model.generation_config.update(eos_token_id=2, pad_token_id=0)
    return model, processor


def save_vlm(folder, kind, seed=0):
    for part in tiny_vlm(kind, seed):
        part.save_pretrained(folder)
    if kind == "llava":  # under the names of the published checkpoints, which a model built from its config lacks
        tensors = load_file(file := f"{folder}/model.safetensors")
        renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): t for name, t in tensors.items()}
        save_file(renamed, file, {"format": "pt"})
    return str(folder)


def picture(seed=0, size=(96, 64)):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def chat(*contents):
    """Turns of user and assistant, each a list of texts and PIL images, in the form that a processor takes."""

    def part(item):
        return {"type": "text", "text": item} if isinstance(item, str) else {"type": "image", "image": item}

    return [{"role": ("user", "assistant")[n % 2], "content": [*map(part, items)]} for n, items in enumerate(contents)]


def processed(processor, messages):
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


@torch.no_grad()
def logprobs(model, inputs, answer_ids):
    """By one forward pass over what the processor made of the prompt."""
    inputs, answer = dict(inputs), torch.tensor([answer_ids])
    for name in [name for name in inputs if name.endswith(("input_ids", "token_type_ids")) or name == "attention_mask"]:
        more = answer if name == "input_ids" else torch.full_like(answer, name == "attention_mask")
        inputs[name] = torch.cat([inputs[name], more], dim=1)
    return oracle.pick(model(**inputs, use_cache=False).logits[0, -len(answer_ids) - 1 : -1].float(), answer_ids)


def gap(model, processor, messages, response):
    inputs = processed(processor, messages)
    assert response.prompt_token_ids == inputs["input_ids"][0].tolist()
    return max(
        (logprobs(model, inputs, choice.token_ids) - torch.tensor(choice.token_logprobs)).abs().max().item()
        for choice in response.choices
    )


def assert_matches(model, processor, chats, responses):
    for messages, response in zip(chats, responses, strict=True):
        assert gap(model, processor, messages, response) < oracle.TOLERANCE

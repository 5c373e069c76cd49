"""Eight samples of one prompt with an image: the native engine beside `model.generate`.

Reading the image, encoding it and prefill are timed, and loading is not. Each measurement has a process of its own.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from processes import apart
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.utils.logging import disable_progress_bar
from workloads import SAMPLES

from swiftlite import InferRequest, RequestConfig, load_engine

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

Run = Callable[[list[dict], int], tuple[int, int]]  # a chat and an answer's length, to the tokens in and out


def native(arguments: argparse.Namespace) -> Run:
    engine = load_engine(arguments.model, device=arguments.device, dtype=arguments.dtype)

    def run(chat: list[dict], length: int) -> tuple[int, int]:
        config = RequestConfig.for_rollout(n=SAMPLES, max_tokens=length, ignore_eos=True, seed=0)
        [response] = engine.infer([InferRequest(chat)], config, use_tqdm=False)
        return response.usage.prompt_tokens, response.usage.completion_tokens

    return run


def generate(arguments: argparse.Namespace, *, rows: int) -> Run:
    model = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=arguments.dtype).to(arguments.device)
    processor = AutoProcessor.from_pretrained(arguments.model)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "num_return_sequences": SAMPLES // rows}

    def run(chat: list[dict], length: int) -> tuple[int, int]:
        inputs = processor.apply_chat_template(
            [chat] * rows, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(model.device, model.dtype)
        output = model.generate(**inputs, min_new_tokens=length, max_new_tokens=length, **sampling).cpu()
        width = inputs["input_ids"].shape[1]
        return width, output[:, width:].numel()

    return run


CONTENDERS = {
    "generate, a row for each sample": partial(generate, rows=SAMPLES),  # as TRL calls it
    "generate, num_return_sequences": partial(generate, rows=1),
    "native": native,
}


def measure(name: str, arguments: argparse.Namespace) -> tuple[float, int]:
    disable_progress_bar()
    run, question = CONTENDERS[name](arguments), {"type": "text", "text": "Describe this picture."}
    run([{"role": "user", "content": [question]}], 2)
    started = time.perf_counter()
    chat = [{"role": "user", "content": [{"type": "image", "path": str(arguments.image)}, question]}]
    prompt_tokens, tokens = run(chat, arguments.length)
    if tokens != SAMPLES * arguments.length:
        raise SystemExit(f"{name} wrote {tokens} tokens of {SAMPLES * arguments.length}")
    return time.perf_counter() - started, prompt_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--image", type=Path, help="by default a drawing of 640x480")
    parser.add_argument("--length", type=int, default=128, help="of each answer")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()

    print(f"{arguments.model} in {arguments.dtype} on {arguments.device}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.image is None:
            arguments.image = Path(folder, "drawing.png")
            Image.effect_mandelbrot((640, 480), (-2, -1, 0.7, 1), 40).convert("RGB").save(arguments.image)
        results = {name: apart(measure, name, arguments) for name in CONTENDERS}
    print(f"{'':34}{'tokens in':>10}{'seconds':>9}{'native is':>11}")
    for name, (seconds, prompt_tokens) in results.items():
        print(f"{name:34}{prompt_tokens:10}{seconds:9.1f}{seconds / results['native'][0]:10.1f}x")


if __name__ == "__main__":
    main()

"""Memory over many rounds of rollout, abort and update on a tiny random model. A leak shows as a rising column."""

import argparse
import gc
import random
import threading

import psutil
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from swiftlite import AdapterRequest, InferEngine, InferRequest, RequestConfig, gather_weights, load_engine, rollout

VOCABULARY = 1024


def play_round(engine: InferEngine, policy: torch.nn.Module, step: int) -> None:
    dice = random.Random(step)
    prompts = [InferRequest(token_ids=dice.choices(range(VOCABULARY), k=dice.randint(5, 60))) for _ in range(3)]
    adapter = AdapterRequest("policy") if step % 2 else None
    engine.update_weights(gather_weights(policy, part="base") if adapter else policy)
    if adapter:
        engine.update_weights(policy, adapter=adapter.name)
    rollout.generate(engine, prompts, RequestConfig.for_rollout(n=4, max_tokens=6), step=step, adapter_request=adapter)

    endless = RequestConfig.for_rollout(n=2, ignore_eos=True)
    streams = [engine.stream(prompt, endless, adapter_request=adapter) for prompt in prompts]
    next(streams[0])
    engine.abort()
    assert all(list(stream)[-1].choices[0].finish_reason == "abort" for stream in streams)
    if step % 10 == 0:
        engine.sleep(level=2)
        engine.wake_up()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    rounds = parser.parse_args().rounds

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes))
    policy = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(f"{'round':>6}{'resident MB':>13}{'Python objects':>16}{'threads':>9}{'KV blocks':>11}")
    with load_engine(policy, tokenizer=tokenizer, share_weights=False) as engine:
        for step in range(1, rounds + 1):
            play_round(engine, policy, step)
            if step % max(rounds // 10, 1) == 0:
                blocks = engine.stats().kv_blocks_used
                gc.collect()
                resident = psutil.Process().memory_info().rss / 1e6
                print(f"{step:6}{resident:13.1f}{len(gc.get_objects()):16}{threading.active_count():9}{blocks:11}")


if __name__ == "__main__":
    main()

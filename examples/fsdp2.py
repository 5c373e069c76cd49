"""Policy gradient under FSDP2, with the engines' weights proven after every sync.

torchrun --nproc-per-node 2 examples/fsdp2.py                  # an engine on each rank, with unequal batches
torchrun --nproc-per-node 2 examples/fsdp2.py --engines 1      # rank 1 has no engine
torchrun --nproc-per-node 2 examples/fsdp2.py --break-rank 1   # its engine fails, and both ranks hear of it
"""

import argparse

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from swiftlite import RequestConfig, SwiftliteError, check_parity, gather_weights, load_engine, rollout


def loss_of(model: torch.nn.Module, batch: rollout.RolloutBatch) -> torch.Tensor:
    """Rewards answers that have fewer characters than the batch's mean."""
    input_ids = torch.cat([batch.prompt_ids, batch.completion_ids], dim=1)
    positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
    keep = batch.completion_ids.shape[1] + 1
    logits = model(input_ids, batch.attention_mask, positions, logits_to_keep=keep, use_cache=False).logits
    logprobs = logits[:, :-1].log_softmax(-1).gather(2, batch.completion_ids[..., None])[..., 0]
    lengths = torch.tensor([float(len(text)) for text in batch.texts], device=logits.device)
    return ((lengths - lengths.mean())[:, None] * logprobs * batch.completion_mask).mean()


def train(arguments: argparse.Namespace, rank: int, device: torch.device) -> None:
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    for module in [*model.model.layers, model]:
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    engine = load_engine(arguments.model, dtype="float32", device=device) if rank < arguments.engines else None
    prompts = [f"What is {rank} + {number}?" for number in range(rank + 1)]

    for step in range(arguments.steps):
        config = RequestConfig.for_rollout(n=4, max_tokens=12, seed=0)
        batches = [None] * distributed.get_world_size()
        distributed.all_gather_object(batches, engine and rollout.generate(engine, prompts, config, step=step))
        loss_of(model, (batches[rank] or batches[0]).to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()

        if engine and rank == arguments.break_rank:
            engine.close()
        if engine:
            engine.update_weights(model)
        else:
            for _ in gather_weights(model):  # the others cannot have a whole tensor without this rank's shard
                pass
        if parity := check_parity(engine, model):
            print(f"step {step} rank {rank}: gap {parity.max_gap:.1e}, weights match: {parity.weights_match}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--engines", type=int, default=2**31, help="how many ranks have one (default: all)")
    parser.add_argument("--break-rank", type=int, help="close this rank's engine before the first sync")
    arguments = parser.parse_args()

    distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    rank, device = distributed.get_rank(), torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", distributed.get_node_local_rank()))
    try:
        train(arguments, rank, device)
    except SwiftliteError as error:
        print(f"rank {rank} stops: {error}", flush=True)
        distributed.barrier()  # every rank gets here, so this would be the place to save a checkpoint
        raise SystemExit(1) from None
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()

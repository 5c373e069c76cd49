"""What each of two ranks does. The first calls tools and the second never does, so they make different calls.

The runs without a LoRA train an MoE with routing replay.
"""

import sys
from pathlib import Path
from unittest import mock

from accelerate import DistributedType, PartialState
from peft import LoraConfig
from torch import distributed
from transformers import TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from infer_engines.weights.sharding import all_gather, is_sharded
from swiftlite import attach, check_parity
from tests.backends.distributed.scenarios import fsdp2
from tests.support import models, oracle, trl
from tests.support.engines import probe

ZERO3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 100, "reduce_bucket_size": 100_000},
    "zero_allow_untested_optimizer": True,
}


def make_trainer(folder, lora, replays=False, **settings):
    caller = trl.tool_caller("mixtral") | {"activation_checkpointing": True} if replays else trl.tool_caller()
    settings |= {"peft_config": LoraConfig(target_modules="all-linear") if lora else None}
    return trl.make_trainer(folder, tools=[trl.double], logging_steps=1, **caller | settings)


def train(trainer, handle, *, shards):
    generation = trainer.vllm_generation
    if distributed.get_rank() == 1:
        generation.generation_kwargs["logit_bias"] = {models.EOS: 8}
    calls, before = trl.record(trainer, check=False), probe(handle.engine)
    trainer.train()
    assert is_sharded(trainer.model_wrapped) == shards
    first, second = all_gather(len(calls))
    assert first > second == 2
    assert max(trl.logged(trainer, trl.GAP)) < oracle.TOLERANCE
    parity = check_parity(handle.engine, trainer.model_wrapped)
    assert parity.weights_match
    assert parity.max_gap < oracle.TOLERANCE
    assert probe(handle.engine)[0].choices[0].token_logprobs != before[0].choices[0].token_logprobs


def with_ddp(folder):
    class OnFirstRank(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.is_world_process_zero:
                oracle.assert_matches(trainer.model, probe(handle.engine))

    trainer = make_trainer(folder, lora=False, replays=True, callbacks=[OnFirstRank()])
    with attach(trainer, share_weights=False, replay_routing=True) as handle:
        train(trainer, handle, shards=False)


def with_fsdp2(folder, lora, replays):
    """accelerate will not shard on a CPU, so we do, after the engine has started on the whole model."""
    trainer = make_trainer(folder, lora, replays)
    with attach(trainer, replay_routing=replays) as handle:
        assert handle.engine.shares_weights
        fsdp2(trainer.model)
        trainer.accelerator.prepare_model = lambda model, **options: model
        train(trainer, handle, shards=True)


def with_zero3(folder, lora, replays):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which would take a minute to compile
    # With use_cpu accelerate leaves DeepSpeed off, and without it, it looks for an accelerator's backend.
    with mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU)):
        trainer = make_trainer(folder, lora, replays, deepspeed=dict(ZERO3), use_cpu=False)
    with attach(trainer, replay_routing=replays) as handle:
        train(trainer, handle, shards=True)
    unset_hf_deepspeed_config()  # or the next model would be partitioned before its test weights are set


def main(folder):
    with_ddp(folder)
    for scenario in (with_fsdp2, with_zero3):
        for lora in (False, True):
            scenario(folder, lora, replays=not lora)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

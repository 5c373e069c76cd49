"""What each of two ranks does. Starting ranks is slow, so one launch plays each scenario that its input names.

Each sharded model has an unsharded twin that takes the same steps on the same data. The twin is the oracle.
"""

import argparse
import asyncio
import contextlib
import io
import json
import sys
import threading
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from swiftlite import (
    AdapterRequest,
    EngineError,
    UnsupportedError,
    WeightSyncError,
    check_parity,
    gather_weights,
    load_engine,
    rollout,
)
from tests.support import engines, models, oracle
from tests.support.engines import probe

CPU = torch.device("cpu")


def fsdp2(model, **options):
    for module in [*(each for each in model.modules() if isinstance(each, LlamaDecoderLayer)), model]:
        fully_shard(module, **options)
    return model


def hybrid_fsdp2(model):
    return fsdp2(model, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard")))


def fsdp1(model, **options):
    from peft import PeftModel
    from peft.utils.other import fsdp_auto_wrap_policy

    policy = fsdp_auto_wrap_policy(model) if isinstance(model, PeftModel) else ModuleWrapPolicy([LlamaDecoderLayer])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=CPU, **options)


def zero3(model):
    import deepspeed

    # Its native shared-memory collectives take a minute to compile. Without them it uses gloo's.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 100,
            "reduce_bucket_size": 100_000,
        },
        "zero_allow_untested_optimizer": True,
    }
    return deepspeed.initialize(model=model, optimizer=sgd(model), config=config)[0]


def sgd(model):
    return torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)


def step(model):
    input_ids = torch.tensor([models.random_ids(20)])
    loss = model(input_ids=input_ids, labels=input_ids).loss
    if hasattr(model, "backward"):
        model.backward(loss)
        model.step()
    else:
        loss.backward()
        sgd(model).step()
        model.zero_grad()


def base():
    return models.small(tie_word_embeddings=True, intermediate_size=97)  # which two ranks cannot split evenly


def policy():
    return models.with_lora(base(), use_dora=True, modules_to_save=["norm"])


def start(model):
    return load_engine(model, tokenizer=models.smol_tokenizer(), share_weights=False, kv_cache_bytes=1 << 20)


def drain(model, **options):
    for _ in gather_weights(model, **options):
        pass


def syncs(shard, make):
    twin, model = make(), shard(make())
    with start(model) as engine:
        oracle.assert_matches(twin, probe(engine))
        for _ in range(2):
            step(twin), step(model)
            assert not check_parity(engine, model).weights_match
            engine.update_weights(model)
            oracle.assert_matches(twin, probe(engine))
            parity = check_parity(engine, model)
            assert parity.weights_match
            assert parity.max_gap < oracle.TOLERANCE
        torch.testing.assert_close(dict(gather_weights(model)), dict(gather_weights(twin)), atol=1e-5, rtol=0)


def adapter_route(shard):
    twin, model = policy(), shard(policy())
    step(twin), step(model)
    if distributed.get_rank() == 1:
        drain(model, part="adapter")
        assert check_parity(None, model) is None
        return
    with start(base()) as engine:
        engine.update_weights(model, adapter="a")
        oracle.assert_matches(twin, probe(engine, "a"))
        assert check_parity(engine, model, adapter_request=AdapterRequest("a")).weights_match


def default_adapter(shard):
    """Rank 1 has no engine, and makes the same call however rank 0's takes the LoRA."""
    twin, model = policy(), shard(policy())
    with start(base()) if distributed.get_rank() == 0 else contextlib.nullcontext() as engine:
        sizes = []
        for _ in range(2):
            step(twin), step(model)
            if engine is None:
                drain(model)
            else:
                sizes.append(engine.update_weights(model, merge_lora=False).bytes)
                oracle.assert_matches(twin, probe(engine))
        assert sizes[1:] in ([], [sum(p.nbytes for p in twin.parameters() if p.requires_grad)])


def replaced_forward(shard):
    for factor in (1.0, 0.5):
        model = base()
        norm = model.model.layers[1].post_attention_layernorm
        norm.forward = lambda hidden, norm=norm, factor=factor: factor * type(norm).forward(norm, hidden)
        model = shard(model)
        with start(base()) as engine:
            with contextlib.nullcontext() if factor == 1 else pytest.raises(WeightSyncError, match="replaced forward"):
                engine.update_weights(model) if distributed.get_rank() == 0 else drain(model)
            oracle.assert_matches(base(), probe(engine))
        step(model)


def hook_on_one_rank(shard):
    model = base()
    if distributed.get_rank() == 0:
        model.model.norm.register_forward_hook(lambda module, inputs, output: None)
    with start(shard(model)) as engine:
        oracle.assert_matches(base(), probe(engine))


def loose_dtensors():
    model = fsdp2(base())
    for source in (model.state_dict(), model.named_parameters(), gather_weights(model)):
        with start(models.small(seed=1, tie_word_embeddings=True, intermediate_size=97)) as engine:
            asyncio.run(engine.update_weights_async(source))
            oracle.assert_matches(base(), probe(engine))


def mixed_precision_copy_is_not_sent():
    model = fsdp2(base(), mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16), reshard_after_forward=False)
    with torch.no_grad():
        model(torch.tensor([[5]]))
    torch.testing.assert_close(dict(gather_weights(model)), base().state_dict(), atol=0, rtol=0)


def partitioned_tensors_are_refused(shard):
    model = shard(base())
    with start(base()) as engine:
        with pytest.raises(WeightSyncError, match=r"(partitioned|of shape).*embed_tokens"):
            engine.update_weights(dict(model.named_parameters()))
        oracle.assert_matches(base(), probe(engine))


def error_on_one_rank(shard, fault):
    """Rank 0 is at fault. Rank 1's engine must not go on with weights that rank 0's lacks."""
    model, is_at_fault = shard(base()), distributed.get_rank() == 0
    step(model)
    shallow = {"wrong shape": models.small(tie_word_embeddings=True), "missing at the end": with_biases()}
    with start(shallow.get(fault, base()) if is_at_fault else base()) as engine:
        source = model.named_parameters() if fault == "closed, lazy source" else model
        if is_at_fault and fault.startswith("closed"):
            engine.close()
        if is_at_fault and fault == "stops iterating":
            for _ in gather_weights(model):
                break
        else:
            cause = "closed" if fault.startswith("closed") else "refused|GeneratorExit"
            with pytest.raises(
                (EngineError, WeightSyncError), match=cause if is_at_fault else f"(?s)rank 0.*({cause})"
            ):
                engine.update_weights(source)
        if not is_at_fault and fault.startswith("closed"):
            oracle.assert_matches(base(), probe(engine))
        elif not is_at_fault:
            with pytest.raises(WeightSyncError, match="complete"):
                probe(engine)
    with start(model) as engine:  # the ranks are still in step
        assert check_parity(engine, model).weights_match


def with_biases():
    return models.small(tie_word_embeddings=True, intermediate_size=97, mlp_bias=True)


def ranks_at_cross_purposes():
    model = fsdp2(policy())
    with start(base()) as engine:
        for call in (partial(engine.update_weights, adapter="a"), partial(check_parity, engine)):
            with pytest.raises(WeightSyncError, match="but rank"):
                call(model) if distributed.get_rank() == 0 else drain(model)


def bad_option_on_the_only_rank_with_an_engine():
    model = fsdp2(base())
    with pytest.raises((UnsupportedError, WeightSyncError), match="no option 'dtyp'"):
        load_engine(model, dtyp="float32") if distributed.get_rank() == 0 else drain(model)


def lazy_source_is_gathered_on_the_calling_thread():
    model, readers = fsdp2(base()), set()
    with start(base()) as engine:
        pairs = (readers.add(threading.current_thread()) or pair for pair in model.named_parameters())
        asyncio.run(engine.update_weights_async(pairs))
    assert readers == {threading.current_thread()}


def ddp_needs_no_other_rank():
    model = torch.nn.parallel.DistributedDataParallel(policy())
    step(model)
    if distributed.get_rank() == 0:
        with start(base()) as engine:
            engine.update_weights(model)
            oracle.assert_matches(model.module, probe(engine))
            assert check_parity(engine, model).weights_match


def seeds_differ_by_rank():
    with start(base()) as engine:
        batch = rollout.generate(engine, [engines.request()], engines.rollout())
    samples = [None, None]
    distributed.all_gather_object(samples, batch.completion_ids.tolist())
    assert samples[0] != samples[1]


def example(engine_ranks, break_rank=None):
    from examples import fsdp2 as script

    arguments = argparse.Namespace(model=sys.argv[2], steps=2, engines=engine_ranks, break_rank=break_rank)
    failure = pytest.raises((EngineError, WeightSyncError), match="closed") if break_rank else contextlib.nullcontext()
    with contextlib.redirect_stdout(io.StringIO()) as printed, failure:
        script.train(arguments, distributed.get_rank(), CPU)
    lines = printed.getvalue().splitlines()
    assert len(lines) == (2 if distributed.get_rank() < engine_ranks and not break_rank else 0)
    for line in lines:
        assert line.endswith("weights match: True")
        assert float(line.split("gap ")[1].split(",")[0]) < oracle.TOLERANCE


SHARDERS = {"fsdp2": fsdp2, "fsdp1": fsdp1, "zero3": zero3}
FAULTS = ["closed", "wrong shape", "missing at the end", "stops iterating"]
SCENARIOS = {
    **{f"{name} full": partial(syncs, shard, base) for name, shard in SHARDERS.items()},
    **{f"{name} merged": partial(syncs, shard, policy) for name, shard in SHARDERS.items()},
    **{f"{name} adapter": partial(adapter_route, shard) for name, shard in SHARDERS.items()},
    **{f"{name} default adapter": partial(default_adapter, shard) for name, shard in SHARDERS.items()},
    **{f"{name} replaced forward": partial(replaced_forward, shard) for name, shard in SHARDERS.items()},
    **{f"{name} hook on one rank": partial(hook_on_one_rank, shard) for name, shard in SHARDERS.items()},
    **{f"{name} {fault}": partial(error_on_one_rank, SHARDERS[name], fault) for name in SHARDERS for fault in FAULTS},
    "fsdp2 closed, lazy source": partial(error_on_one_rank, fsdp2, "closed, lazy source"),
    "fsdp2 on a 2-D mesh": partial(syncs, hybrid_fsdp2, base),
    "fsdp2 on a 2-D mesh closed": partial(error_on_one_rank, hybrid_fsdp2, "closed"),
    "fsdp1 original parameters": partial(syncs, partial(fsdp1, use_orig_params=True), base),
    "fsdp1 partitioned": partial(partitioned_tensors_are_refused, partial(fsdp1, use_orig_params=True)),
    "zero3 partitioned": partial(partitioned_tensors_are_refused, zero3),
    "loose DTensors": loose_dtensors,
    "mixed precision": mixed_precision_copy_is_not_sent,
    "cross purposes": ranks_at_cross_purposes,
    "bad option": bad_option_on_the_only_rank_with_an_engine,
    "async with a lazy source": lazy_source_is_gathered_on_the_calling_thread,
    "ddp": ddp_needs_no_other_rank,
    "seeds": seeds_differ_by_rank,
    "example with unequal batches": partial(example, 2),
    "example with one engine": partial(example, 1),
    "example with a broken rank": partial(example, 2, break_rank=1),
}


def next_name():
    name = [sys.stdin.readline().strip() if distributed.get_rank() == 0 else None]
    distributed.broadcast_object_list(name)
    return name[0]


def outcome_of(scenario):
    try:
        scenario()
    except BaseException:
        traceback.print_exc()  # the other rank may now wait in vain, and then this is all that shows
        return traceback.format_exc()
    return "passed"


def main():
    distributed.init_process_group("gloo")
    while name := next_name():
        outcomes = [None, None]
        distributed.all_gather_object(outcomes, outcome_of(SCENARIOS[name]))
        if distributed.get_rank() == 0:
            (draft := Path(sys.argv[1], "draft")).write_text(json.dumps(outcomes))
            draft.rename(draft.with_name(name))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()

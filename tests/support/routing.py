"""Sees which experts a model uses, from what its experts modules get."""

import contextlib

import torch

from infer_engines.routing.records import Record


def experts_modules(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


@contextlib.contextmanager
def watched(model):
    """The list to which each call of an experts module adds its indices and weights, both [tokens, top_k]."""
    calls, modules = [], experts_modules(model)

    def note(module, args):
        if module not in modules:  # an engine's copy of the hook
            return
        if len(args) == 3:
            calls.append(args[1:])
        else:  # Llama 4 gives each expert all tokens, and scales to zero those that are not its own
            sizes = args[0].view(module.num_experts, -1, args[0].shape[-1]).norm(dim=-1).T
            calls.append(sizes.topk(int(sizes[0].count_nonzero()))[::-1])

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(note))
        yield calls


def used_by(calls):
    """[tokens, layers, top_k], of one forward pass."""
    return torch.stack([indices for indices, _ in calls], 1)


@torch.no_grad()
def own_experts(model, token_ids):
    input_ids = torch.as_tensor(token_ids)[None]
    with watched(model) as calls:
        model(input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False)
    return used_by(calls)


def own_record(model, token_ids):
    return Record(torch.as_tensor(token_ids), own_experts(model, token_ids).short())


def assert_same_experts(ours, theirs):
    assert torch.as_tensor(ours).sort().values.tolist() == theirs.sort().values.tolist()


def assert_recorded(model, responses):
    for response in responses:
        for choice in response.choices:
            token_ids = [*response.prompt_token_ids, *choice.token_ids[:-1]]
            assert_same_experts(choice.routed_experts.tolist(), own_experts(model, token_ids))


def routers_of(model):
    return [weight for name, weight in model.named_parameters() if name.endswith(("gate.weight", "router.weight"))]


@torch.no_grad()
def change_routers_(model):
    for weight in routers_of(model):
        weight.copy_(weight.roll(1, 0))

"""The reference: one plain transformers forward pass over the same ids."""

import torch

TOLERANCE = 1e-4


@torch.no_grad()
def logits(model, prompt_ids, answer_ids):
    """[len(answer_ids), vocab]: those that predict each token of the answer."""
    if model.config.is_encoder_decoder:
        return model(input_ids=torch.tensor([prompt_ids]), labels=torch.tensor([answer_ids])).logits[0].float()
    input_ids = torch.tensor([[*prompt_ids, *answer_ids[:-1]]])
    output = model(
        input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False, logits_to_keep=len(answer_ids)
    )
    return output.logits[0, -len(answer_ids) :].float()


def pick(scores, token_ids):
    return scores.log_softmax(-1)[range(len(token_ids)), token_ids]


def logprobs(model, prompt_ids, answer_ids, temperature=1.0):
    return pick(logits(model, prompt_ids, answer_ids) / temperature, answer_ids)


def gaps(model, responses, temperature=1.0):
    return torch.cat(
        [
            logprobs(model, response.prompt_token_ids, choice.token_ids, temperature)
            - torch.tensor(choice.token_logprobs)
            for response in responses
            for choice in response.choices
        ]
    ).abs()


def assert_matches(model, responses, temperature=1.0):
    gap = gaps(model, responses, temperature).max().item()
    assert gap < TOLERANCE, f"the logprobs are {gap:.1e} from the oracle's"


def assert_differs(model, responses):
    assert gaps(model, responses).max() > 100 * TOLERANCE

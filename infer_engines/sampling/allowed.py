"""The rules that narrow a sample's next token by the tokens that it has so far."""

from infer_engines.sampling.constraints.matcher import Bitmask
from infer_engines.sampling.jobs import GenerateJob
from infer_engines.sampling.samples import Sample


def has_rules(job: GenerateJob) -> bool:
    return job.constraint is not None or job.thought is not None


def allowed_ids(sample: Sample) -> Bitmask | int | None:
    """The ids that may come next, or the one that must, whatever else bans it. None leaves the row as it is.

    A backend may take tokens back or build the sample anew, so the answer must follow from `sample.token_ids`.
    """
    if sample.budget and (forced := sample.budget.forced_id(sample.token_ids, sample.answered)) is not None:
        return forced
    if sample.matcher is None:
        return None
    return sample.matcher.allowed(sample.token_ids, sample.answered, may_stop=sample.generated >= sample.job.min_tokens)

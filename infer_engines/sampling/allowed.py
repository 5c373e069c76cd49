"""The rules that narrow a sample's next token by the tokens that it has so far."""

import numpy as np
from numpy.typing import NDArray

from infer_engines.sampling.jobs import GenerateJob
from infer_engines.sampling.samples import Sample

Bitmask = NDArray[np.uint8]  # a bit for each id, the lowest first. Ids past its end are not allowed


def has_rules(job: GenerateJob) -> bool:
    return False


def allowed_ids(sample: Sample) -> Bitmask | int | None:
    """The ids that may come next, or the one that must, whatever else bans it. None leaves the row as it is.

    A backend may take tokens back or build the sample anew, so the answer must follow from `sample.token_ids`.
    """
    return None

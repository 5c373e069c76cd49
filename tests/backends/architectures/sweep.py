"""Checks every causal model of the installed transformers, and writes docs/reference/models.md.

python -m tests.backends.architectures.sweep RESULTS.jsonl [MODEL_TYPE ...]

It checks the types that you name, or else those that RESULTS.jsonl lacks. It writes the page once that file has every
type, and none that is wrong or has crashed.
"""

import json
import sys
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as MODEL_TYPES

from swiftlite import UnsupportedError
from tests.backends.architectures import checks, page
from tests.support import oracle
from tests.support.architectures import tiny_of

_MOST_PARAMETERS = 30_000_000


def build(model_type):
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in tiny_of(model_type).parameters())
    if parameters > _MOST_PARAMETERS:
        raise ValueError(f"it still has {parameters} parameters")
    oracle.logits(model := tiny_of(model_type), [5, 6], [7, 8])
    return model


def check(model_type):
    try:
        model = build(model_type)
    except Exception as error:
        return {"way": "unbuilt", "reasons": [repr(error)]}
    try:
        way, reasons, gap = checks.run(model)
    except UnsupportedError as error:
        return {"way": "refused", "reasons": [str(error).partition(" ")[2]]}
    except Exception as error:
        return {"way": "crashed", "reasons": [repr(error)]}
    if not gap < oracle.TOLERANCE:
        way, reasons = "wrong", [way, *reasons]
    return {"way": way, "reasons": reasons, "gap": gap}


def read(file):
    """A later line replaces an earlier one."""
    return dict(map(json.loads, file.read_text().splitlines()))


def main(path, *model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    (file := Path(path)).touch()
    for model_type in model_types or sorted(MODEL_TYPES.keys() - read(file).keys()):
        line = json.dumps([model_type, check(model_type)])
        with file.open("a") as results:
            print(line, file=results)
        print(line, flush=True)
    results = read(file)
    if faulty := [name for name, result in results.items() if result["way"] in ("wrong", "crashed")]:
        return f"Wrong or crashed: {', '.join(faulty)}"
    if results.keys() >= MODEL_TYPES.keys():
        page.write(results)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)

"""docs/reference/models.md, from the results of the sweep."""

import re
import textwrap
from collections import defaultdict

import transformers

from tests.backends.architectures.checks import GENERATE, PAGED, RECURRENT, UNPAGED
from tests.backends.environments import ROOT

_PAGE = """\
# Models

```python
engine = load_engine(model)
engine.backend_name  # "native", or "transformers" if it runs through model.generate
```

This page lists the {total} causal language models of transformers {version} by `model_type`. The engine keeps no such
list: it [tries each model as it loads it](backends.md#falling-back-to-modelgenerate), so another config or another
release of transformers may run in another way.

Each type ran on a CPU in float32, as a tiny random model with text prompts. The prompts share a prefix, have mixed
lengths and pass the model's windows, and the native backend prefills them in chunks. For each type that runs, the
logprobs were within 1e-4 of a forward pass, before and after a weight update. This command repeats the check and writes
this page:

```sh
python -m tests.backends.architectures.sweep results.jsonl
```

## Native, with paged attention

{paged}

## Native, with recurrent state

{recurrent}

## Native, with some layers run for each sequence alone

Those layers use transformers' own cache, as an indexer or a compressor does. The rest of the model is batched, and
there are no graphs.

{unpaged}

`kolibri1_1` rounds its keys and values to 4 bits, so two plain forward passes over the same tokens can differ too. With
other random weights, its logprobs were up to 0.014 from those of a forward pass.

## Through `model.generate`

These run on [the transformers backend](backends.md#the-transformers-backend), which is slower.

{generate}

The scan of `jamba`, `mamba` and `falcon_mamba` in transformers ignores a cached state, so a prompt cannot be prefilled
in chunks.

Of those, these also run without a cache, which is much slower:

{uncached}

## Refused

These raise `UnsupportedError` for `score` and for any request with logprobs.

{refused}

`doge` is refused only if `max_model_len` is above its `keep_window_size`.

## Not checked

The sweep could not build a small model of these types. They get the same trials at load as the others.

{unbuilt}
"""


def write(results):
    def names(way):
        return textwrap.fill(
            _listed(name for name in results if results[name]["way"] == way), 120, break_on_hyphens=False
        )

    def table(way, index):
        rows = defaultdict(list)
        for name, result in results.items():
            for reason in result["reasons"][index : index + 1] if result["way"] == way else ():
                rows[re.sub(r" \(\w+Error: .*|, so no .*", "", reason, flags=re.DOTALL)].append(name)
        lines = [f"| It {reason}. | {_listed(rows[reason])} |" for reason in sorted(rows)]
        return "\n".join(["| Reason | Types |", "|---|---|", *lines])

    lists = {way: names(way) for way in (PAGED, RECURRENT, UNPAGED, "unbuilt")}
    tables = {GENERATE: table(GENERATE, 0), "uncached": table(GENERATE, 1), "refused": table("refused", 0)}
    text = _PAGE.format(total=len(results), version=transformers.__version__, **lists, **tables)
    (ROOT / "docs/reference/models.md").write_text(text)


def _listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))

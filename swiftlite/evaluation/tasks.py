"""Runs lm-evaluation-harness tasks on an engine. The harness is an extra, so it is imported at first use."""

import contextlib
import difflib
import importlib.util
import json
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, SwiftliteError, UnsupportedError
from infer_engines.protocol import InferEngine
from infer_engines.requests import AdapterRequest
from swiftlite.evaluation.aggregation import Score
from swiftlite.evaluation.intervals import interval_around

_LENGTH_ALIASES = ("max_new_tokens", "max_tokens", "max_completion_tokens")


class Tasks:
    """Tasks, groups or tags by name, or task files by path."""

    def __init__(
        self,
        names: Sequence[str],
        *,
        include_path: str | None = None,
        limit: int | None = None,
        num_fewshot: int | None = None,
    ) -> None:
        """Finds the tasks and their datasets before any model loads."""
        if importlib.util.find_spec("lm_eval") is None:
            raise SwiftliteError("lm-evaluation-harness is not installed: run pip install 'swiftlite[eval]'")
        self._names = list(dict.fromkeys(names))
        if include_path is not None and not Path(include_path).is_dir():
            raise InvalidRequestError(f"include_path {include_path} is not a folder")
        self._limit = limit
        self._num_fewshot = None if num_fewshot is None else checks.integer("num_fewshot", num_fewshot, low=0)
        with _in_harness(f"cannot load {', '.join(self._names)}"):
            self._manager = _find(self._names, include_path)
            loaded = self._manager.load(self._names)["tasks"]
        for name, task in loaded.items():
            if getattr(task, "UNSAFE_CODE", False):
                raise UnsupportedError(
                    f"{name} executes the model's answers: "
                    "run it with python -m swiftlite.evaluation.harness --confirm_run_unsafe_code"
                )
            if getattr(task, "MULTIMODAL", False):
                raise UnsupportedError(f"{name} needs images or audio, and the swiftlite model takes only text")

    def run(
        self,
        engine: InferEngine,
        *,
        chat: bool,
        system: str | None,
        seed: int,
        gen_kwargs: dict[str, Any],
        adapter_request: AdapterRequest | None = None,
        output: Path | None = None,
    ) -> dict[str, Score]:
        """Scores under keys like 'gsm8k/exact_match,strict-match'. The harness's own results JSON goes to `output`.

        `seed` is for sampling. Few-shot examples are drawn with the harness's default, as in published figures.
        """
        from lm_eval import simple_evaluate
        from lm_eval.utils import handle_non_serializable

        from swiftlite.evaluation.harness import SwiftliteLM

        with _in_harness(f"cannot evaluate {', '.join(self._names)}"):
            results = simple_evaluate(
                model=SwiftliteLM(engine, adapter_request=adapter_request, seed=seed),
                tasks=self._names,  # built anew, because a run writes its settings into the tasks
                task_manager=self._manager,
                limit=self._limit,
                num_fewshot=self._num_fewshot,
                apply_chat_template=chat,
                system_instruction=system,
                gen_kwargs=_overriding(gen_kwargs),
                log_samples=False,
                torch_random_seed=None,
            )
        if results is None:
            raise UnsupportedError("the harness gives results only where LOCAL_RANK is 0: evaluate on that rank")
        if output is not None:
            text = json.dumps(results, indent=2, default=handle_non_serializable, ensure_ascii=False)
            try:
                output.parent.mkdir(parents=True, exist_ok=True)
                output.write_text(text + "\n", encoding="utf-8")
            except OSError as error:
                raise SwiftliteError(f"cannot write {output}: {error.strerror}") from error
        return dict(_scores(results["results"], results["n-samples"]))


def _find(names: Sequence[str], include_path: str | None) -> Any:
    from lm_eval.tasks import TaskManager

    # Indexing the harness's own thousands of tasks takes seconds. A group or a tag may draw on them.
    local = TaskManager(include_path=include_path, include_defaults=False)
    if set(names) <= set(local.all_subtasks):
        return local
    manager = TaskManager(include_path=include_path)
    for name in names:
        if name not in manager.all_tasks and not (name.endswith(".yaml") and Path(name).is_file()):
            close = difflib.get_close_matches(name, manager.all_tasks, n=1)
            hint = f"did you mean {close[0]!r}?" if close else "`lm_eval ls tasks` lists them"
            raise InvalidRequestError(f"there is no task {name!r}: {hint}")
    return manager


@contextlib.contextmanager
def _in_harness(failure: str) -> Iterator[None]:
    """The harness seeds the global generators and prints to stdout, and a task's own code can raise anything."""
    import numpy
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    # Some tasks shuffle their choices as they load, and `datasets` caches the outcome.
    random.seed(DEFAULT_RANDOM_SEED)
    numpy.random.seed(DEFAULT_OTHER_SEED)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except SwiftliteError:
        raise
    except Exception as error:
        raise SwiftliteError(f"{failure}: {type(error).__name__}: {' '.join(str(error).split())[:400]}") from error
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


def _overriding(gen_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Spelt so that they win: a task's `max_gen_toks` outranks its aliases, and its `do_sample` a temperature."""
    given = {
        "max_gen_toks" if name in _LENGTH_ALIASES else name: value
        for name, value in gen_kwargs.items()
        if value is not None
    }
    if "temperature" in given:
        given.setdefault("do_sample", given["temperature"] > 0)
    return given


def _scores(results: Mapping[str, Mapping[str, Any]], sizes: Mapping[str, Any]) -> Iterator[tuple[str, Score]]:
    for task, entries in results.items():
        for key, value in entries.items():
            metric, has_filter, filter_name = key.partition(",")
            if has_filter and not metric.endswith("_stderr") and isinstance(value, Real):
                stderr = entries.get(f"{metric}_stderr,{filter_name}")
                error = float(stderr) if isinstance(stderr, Real) else None
                interval = interval_around(float(value), error, sizes.get(task, {}).get("effective", 0))
                yield f"{task}/{key}", Score(float(value), *interval)

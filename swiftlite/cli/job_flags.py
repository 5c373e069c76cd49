"""The flags of a job over a dataset, which `swift infer` and `swift eval` share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.generation_config import amounts_to_greedy
from swiftlite.cli.checkpoints import Checkpoint
from swiftlite.cli.flags import ModelFlags, SamplingFlags, text_of_flag
from swiftlite.cli.parsing import flag
from swiftlite.data.dataset import Dataset
from swiftlite.data.questions import PromptTemplate
from swiftlite.data.reading import Reading

DATASET_FLAGS = (
    *("val_dataset", "split", "columns", "val_dataset_sample", "data_seed", "load_data_args", "metric"),
    *("allowed_media_domains", "allowed_local_media_path", "encoding", "prompt_template"),
)
_FILTERS_OFF = {"top_k": (None, -1, 0), "top_p": (None, 1), "min_p": (None, 0)}


@dataclass(frozen=True, kw_only=True)
class JobFlags(SamplingFlags, ModelFlags, ABC):
    evaluates: ClassVar[bool] = False

    val_dataset: tuple[str, ...] = flag("Files, folders or hub ids, each as name[:subset][#N].", ())
    split: str | None = flag("The split of a folder or a hub dataset (default: test, or else validation).")
    columns: dict[str, str] | None = flag('New names for columns, such as {"title": "query"}.')
    prompt_template: str | None = flag("Each row's question, such as '{context} {question}', or a .txt file of it.")
    encoding: str | None = flag("The encoding of text files that are not in Unicode, such as gbk or cp1252.")
    val_dataset_sample: int | None = flag("Take a random sample of N rows.")
    data_seed: int = flag("Seeds that sample (default: 42).", 42)
    load_data_args: bool = flag("Use the validation data that an ms-swift checkpoint was trained with.", False)
    allowed_media_domains: tuple[str, ...] = flag("Private hosts that a hub dataset may name, as HOST[:PORT].", ())
    allowed_local_media_path: Path | None = flag("A folder whose images a hub dataset may name.")
    metric: tuple[str, ...] = flag("acc, exact_match, math, rouge, FILE.py:FUNCTION or MODULE:FUNCTION.", ())

    @abstractmethod
    def result_paths(self) -> list[Path]:
        """Those that the user named."""

    @abstractmethod
    def result_folder(self, checkpoint: Checkpoint) -> Path:
        """Where its file goes otherwise."""

    def row_limit(self) -> int | None:
        return None

    def question_template(self) -> PromptTemplate | None:
        given = self.prompt_template
        return None if given is None else PromptTemplate(text_of_flag("prompt_template", given))

    def filters(self) -> list[str]:
        """The names of those that are on."""
        return [name for name, off in _FILTERS_OFF.items() if getattr(self, name) not in off]

    def check_all_take_effect(self) -> None:
        if self.metric and self.n > (self.num_beams or 1) and amounts_to_greedy(self.temperature, self.top_k):
            raise InvalidRequestError(
                f"greedy samples are all equal, so scoring --n {self.n} needs a --temperature above 0, and no --top_k 1"
            )
        if self.val_dataset_sample is None:
            self.refuse("seeds a random sample of the rows, so it needs --val_dataset_sample", "data_seed")
        if self.val_dataset:
            self.refuse("takes the checkpoint's data, and --val_dataset names other data: drop one", "load_data_args")
        if not self.load_args:
            self.refuse("reads args.json, so it does not go with --load_args false", "load_data_args")

    def open_dataset(self, checkpoint: Checkpoint, reading: Reading) -> Dataset:
        specs, columns = list(self.val_dataset), self.columns
        if not specs:
            if checkpoint.saved is None:
                raise InvalidRequestError(
                    f"--load_data_args needs ms-swift's args.json, and {checkpoint.name} has none"
                )
            specs, saved_columns = checkpoint.saved.validation_data(strict=reading.strict)
            columns = columns or saved_columns
            if not specs:
                raise InvalidRequestError(f"{checkpoint.saved.path} names no validation data: drop --load_data_args")
        if (sample := self.val_dataset_sample) is not None:
            checks.integer("--val_dataset_sample", sample, low=1, high=2**31)
        seed = checks.integer("--data_seed", self.data_seed, low=0, high=2**32 - 1)
        reading = replace(reading, encoding=self.encoding)
        return Dataset.open(specs, columns, self.split, reading, sample=sample, seed=seed, limit=self.row_limit())

    def refuse(self, reason: str, *names: str) -> None:
        """For flags that would otherwise be ignored."""
        for name in names:
            if getattr(self, name) not in (getattr(type(self), name, {}), {}):
                raise InvalidRequestError(f"--{name} {reason}")

"""The engine of `swift sample`."""

from collections import Counter
from typing import Any

from swift.utils import get_logger, safe_snapshot_download

from infer_engines.errors import UnsupportedError
from infer_engines.protocol import Capability
from infer_engines.registry import load_engine
from infer_engines.requests import AdapterRequest, RequestConfig
from infer_engines.sampling.seeds import hashed_seed
from swiftlite.integrations.ms_swift.engine import TemplateEngine
from swiftlite.integrations.ms_swift.settings import RolloutSettings


class SamplerEngine(TemplateEngine):
    strict = False

    def __init__(self, settings: RolloutSettings, sampler: Any) -> None:
        super().__init__(sampler.template)
        arguments = sampler.args
        if len(arguments.adapters) > 1 or (arguments.adapters and settings.url):
            raise UnsupportedError("swift sample takes one of --adapters, and with a server, none")
        self._adapter = AdapterRequest("sampled", arguments.adapters[0]) if arguments.adapters else None
        self._seed = arguments.seed
        self._seen: Counter[int] = Counter()
        options = {"tokenizer": self.engine_processor(), **settings.options}
        if settings.url:
            self.engine = load_engine(settings.url, settings.backend, **options)
        else:  # so far, ms-swift has fetched only the tokenizer
            folder = safe_snapshot_download(
                arguments.model, arguments.model_revision, use_hf=arguments.use_hf, hub_token=arguments.hub_token
            )
            self.engine = load_engine(folder, settings.backend, **{"dtype": arguments.torch_dtype} | options)
        get_logger().info(f"Sampling runs on swiftlite's {settings.backend} backend.")

    def infer(self, infer_requests: list[Any], request_config: Any) -> list[Any]:
        """The seed follows from the rows and not from their place, so `--resume` and `--data_range` keep it."""
        rows = hashed_seed(repr([(row["messages"], row.get("images")) for row in infer_requests]))
        self._seen[rows] += 1
        seed = hashed_seed(repr((self._seed, rows, self._seen[rows])))
        takes_seed = Capability.SEED in self.engine.capabilities
        config = RequestConfig(**self.settings_of(request_config), seed=seed if takes_seed else None)
        answers = self.answer(self.engine, infer_requests, config, self._adapter)
        for problem in {str(answer) for answer in answers if isinstance(answer, Exception)}:
            get_logger().warning(f"A row gets no samples: {problem}")
        return answers

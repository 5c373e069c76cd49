"""What a JSON schema costs on the rollout workload, and how many finished samples are valid by one.

Free and constrained rollouts take turns on one engine, and write the same number of tokens. Needs jsonschema.
"""

import argparse
import json
import statistics
import time

import jsonschema
import workloads
from workloads import Workload

from swiftlite import InferEngine, RequestConfig, load_engine


def record(**properties: object) -> dict[str, object]:
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


STEP = record(explanation={"type": "string"}, result={"type": "number"})
SOLUTION = record(steps={"type": "array", "items": STEP, "minItems": 50})  # so that no answer ends early
PERSON = record(
    name={"type": "string", "maxLength": 20},
    age={"type": "integer", "minimum": 0, "maximum": 120},
    role={"enum": ["student", "teacher", "retired"]},
    pets={"type": "array", "items": {"type": "string", "pattern": "^[a-z]{2,8}$"}, "maxItems": 2},
)


def rates(engine: InferEngine, workload: Workload, schema: dict[str, object] | None) -> tuple[float, float]:
    """Tokens a second, of wall time and of CPU time."""
    requests = [{"token_ids": prompt} for prompt in workload.prompts]
    settings = {"n": workload.samples, "ignore_eos": True, "seed": 0, "json_schema": schema}
    configs = [RequestConfig.for_rollout(max_tokens=length, **settings) for length in workload.lengths]
    engine.flush_cache()
    wall, cpu = time.perf_counter(), time.process_time()
    tokens = sum(response.usage.completion_tokens for response in engine.infer(requests, configs, use_tqdm=False))
    if tokens != workload.tokens:
        raise SystemExit(f"the engine wrote {tokens} tokens of {workload.tokens}")
    return tokens / (time.perf_counter() - wall), tokens / (time.process_time() - cpu)


def is_valid(text: str) -> bool:
    try:
        jsonschema.validate(json.loads(text), PERSON)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--samples", type=int, default=200, help="to check against a schema")
    parser.add_argument("--shorten", type=int, default=1, help="divides the rollout's lengths")
    arguments = parser.parse_args()
    workload = workloads.rollout(arguments.model, workloads.PROBLEMS).shortened(arguments.shorten)
    with load_engine(arguments.model, device=arguments.device) as engine:
        started = time.perf_counter()
        engine.infer(["Hi"], RequestConfig(json_schema=SOLUTION, max_tokens=1))
        print(f"The first constrained request, which reads the vocabulary, took {time.perf_counter() - started:.1f} s.")
        rounds = [[rates(engine, workload, schema) for schema in (None, SOLUTION)] for _ in range(arguments.rounds)]
        for column, clock in enumerate(["wall", "CPU"]) if rounds else ():
            free, held = (statistics.median(each[kind][column] for each in rounds) for kind in (0, 1))
            print(
                f"Tokens a second of {clock} time: {free:.1f} free, {held:.1f} constrained, cost {1 - held / free:.1%}"
            )
        if arguments.samples:
            config = RequestConfig(json_schema=PERSON, n=arguments.samples, temperature=1.0, seed=0, max_tokens=200)
            [response] = engine.infer(["Invent a person, and describe them in JSON."], config, use_tqdm=False)
            finished = [choice.text for choice in response.choices if choice.finish_reason == "stop"]
            valid = sum(map(is_valid, finished))
            print(f"Of {arguments.samples} samples, {len(finished)} finished and {valid} are valid.")


if __name__ == "__main__":
    main()

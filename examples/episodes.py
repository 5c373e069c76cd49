"""Multi-turn episodes: the model guesses a number, and the environment says higher or lower."""

import re

from swiftlite import RequestConfig, load_engine, rollout

SECRET = 7


class GuessingGame:
    def step(self, messages: list[dict[str, str]]) -> list[dict[str, str]] | None:
        guesses = [int(digits) for digits in re.findall(r"\d+", messages[-1]["content"])]
        if guesses[-1:] == [SECRET]:
            return None
        hint = "Reply with a number." if not guesses else "Higher." if guesses[-1] < SECRET else "Lower."
        return [{"role": "user", "content": hint}]


def main() -> None:
    prompt = "Pick a number from 1 to 9. Reply with the number only."
    config = RequestConfig.for_rollout(n=4, max_tokens=48, temperature=0.7, seed=0)
    with load_engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
        batch = rollout.run_episodes(engine, [prompt], GuessingGame, config, max_turns=3)
    for messages, reason, mask in zip(batch.messages, batch.finish_reasons, batch.completion_mask, strict=True):
        print(f"\n{reason}, with {mask.sum()} tokens to train on")
        for message in messages[1:]:
            print(f"  {message['role']}: {message['content']!r}")


if __name__ == "__main__":
    main()

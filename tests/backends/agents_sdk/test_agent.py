"""The real OpenAI Agents SDK against a server on loopback. The model is random, and only a grammar makes it call."""

import asyncio
from typing import Literal

import agents
import openai
import pydantic
import pytest

from swiftlite import load_engine
from tests.support import models
from tests.support.servers import served
from tests.support.tools import stock_tokenizer

agents.set_tracing_disabled(True)


class Report(pydantic.BaseModel):
    is_high: bool


@pytest.fixture(scope="module")
def server():
    model, tokenizer = models.tiny(max_position_embeddings=4096), stock_tokenizer("qwen2_5", has_tags=True)
    with (
        load_engine(model, tokenizer=tokenizer, device="cpu", kv_cache_bytes=2**24) as engine,
        served(engine) as server,
    ):
        yield server


@pytest.mark.parametrize(("choice", "streams"), [("required", False), ("tide", True)])
def test_agent_calls_its_tool_and_then_gives_its_typed_answer(server, choice, streams, monkeypatch):
    ports, prompts = [], []
    tokenizer = server.service.engine.tokenizer
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(
        type(tokenizer), "apply_chat_template", lambda _, *args, **kwargs: note(prompts, render(*args, **kwargs))
    )

    @agents.function_tool
    def tide(port: Literal["Brest", "Cork"]) -> str:
        """The height of the tide."""
        ports.append(port)
        return f"7 metres at {port}"

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=http) as client:
            # The bias has it call only when it must.
            bias = {"logit_bias": {tokenizer.convert_tokens_to_ids("<tool_call>"): -100}}
            settings = agents.ModelSettings(tool_choice=choice, parallel_tool_calls=False, extra_args=bias)
            model = agents.OpenAIChatCompletionsModel("tiny", client)
            agent = agents.Agent("Pilot", model=model, tools=[tide], model_settings=settings, output_type=Report)
            if not streams:
                return await agents.Runner.run(agent, "How high is the tide?")
            result = agents.Runner.run_streamed(agent, "How high is the tide?")
            async for _ in result.stream_events():
                pass
            return result

    assert isinstance(asyncio.run(run()).final_output, Report)
    [port] = ports
    call = f'<tool_call>\n{{"name": "tide", "arguments": {{"port": "{port}"}}}}\n</tool_call>'
    assert any(call in prompt and f"7 metres at {port}" in prompt for prompt in prompts)


def note(prompts, prompt):
    prompts.append(prompt)
    return prompt

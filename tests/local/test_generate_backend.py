"""What runs through `model.generate`: beam search, encoder-decoder models and state-space layers."""

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from swiftlite import InferRequest, RequestConfig, UnsupportedError
from tests.support import models, oracle
from tests.support.engines import assert_idle, ids_of, request, rollout


def generated(model, prompt_ids, **settings):
    input_ids = torch.tensor([prompt_ids])
    output = model.generate(input_ids, attention_mask=torch.ones_like(input_ids), do_sample=False, **settings)
    return output[:, 1 if model.config.is_encoder_decoder else len(prompt_ids) :].tolist()


def fallbacks(caplog):
    return [record for record in caplog.records if "model.generate" in record.getMessage()]


def test_beam_search_is_generates(start, reference):
    engine = start(reference)
    beams = RequestConfig(num_beams=3, n=2, max_tokens=6, length_penalty=0.5, logprobs=True)
    responses = engine.infer([request(10), request(30)], [beams, rollout()])
    settings = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 6, "length_penalty": 0.5}
    assert ids_of(responses)[0] == generated(reference, request(10).token_ids, **settings)
    oracle.assert_matches(reference, responses)


def test_beam_ends_at_eos_or_a_stop_string(start):
    ids = [*models.encode("one two three"), models.EOS]
    engine = start(models.scripted([100, *ids]))
    configs = [RequestConfig(num_beams=2, max_tokens=8, stop=stop) for stop in ((), "wo")]
    choices = [response.choices[0] for response in engine.infer([{"token_ids": [100]}] * 2, configs)]
    assert [(c.message.content, c.token_ids, c.finish_reason) for c in choices] == [
        ("one two three", ids, "stop"),
        ("one t", ids[:2], "stop"),
    ]


def test_beam_passes_a_stop_string_that_comes_before_min_tokens(start):
    ids = [*models.encode("one two three four five"), models.EOS]
    config = RequestConfig(num_beams=2, max_tokens=8, min_tokens=3, stop="two")
    [response] = start(models.scripted([100, *ids])).infer([{"token_ids": [100]}], config)
    assert response.choices[0].token_ids == ids


def test_pad_id_that_the_model_lacks_is_not_used(start):
    model = models.tiny()
    model.generation_config.pad_token_id = model.config.vocab_size
    oracle.assert_matches(model, start(model).infer([request(5), request(9)], rollout()))


def test_beam_search_can_be_aborted(start, reference):
    engine = start(reference)
    stream = engine.stream(request(), RequestConfig(num_beams=2, ignore_eos=True))
    engine.abort()
    assert [chunk.choices[0].finish_reason for chunk in stream] == ["abort"]
    assert_idle(engine)


def test_beam_search_refuses_what_it_would_ignore(start, reference):
    with pytest.raises(UnsupportedError, match="presence_penalty with num_beams"):
        start(reference).infer([request()], RequestConfig(num_beams=2, presence_penalty=1.0))


def test_native_logs_the_fallback_for_beams_once(load, reference, caplog):
    load(reference).infer([request()] * 2, RequestConfig(num_beams=2, max_tokens=2))
    assert len(fallbacks(caplog)) == 1


def test_encoder_decoder(load, caplog):
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(models.FLAN), AutoTokenizer.from_pretrained(models.FLAN)
    engine = load(models.FLAN)
    texts = ["Translate to German: The house is small.", "Is the sky blue?"]
    requests = [InferRequest(prompt=text) for text in texts]

    for num_beams in (1, 2):
        responses = engine.infer(requests, RequestConfig(max_tokens=12, num_beams=num_beams, logprobs=True))
        oracle.assert_matches(model, responses)
        for text, [choice] in zip(texts, (response.choices for response in responses), strict=True):
            [expected] = generated(model, tokenizer.encode(text), max_new_tokens=12, num_beams=num_beams)
            assert (choice.token_ids, choice.finish_reason) == (expected, "stop")
            assert choice.message.content == tokenizer.decode(expected, skip_special_tokens=True)
    oracle.assert_matches(model, engine.infer(requests, rollout(n=2, max_tokens=4)))
    assert len(fallbacks(caplog)) == 1
    with pytest.raises(UnsupportedError, match="score"):
        engine.score([[5, 6]])


HYBRIDS = {
    "mamba": {"state_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
}


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_state_space_models_fall_back(load, caplog, model_type):
    model, trained = (models.tiny(model_type, seed, vocab_size=1024, **HYBRIDS[model_type]) for seed in (0, 1))
    engine = load(model, share_weights=False)
    requests = [request(5), request(19), request(19, seed=1)]
    oracle.assert_matches(model, engine.infer(requests, rollout(n=2, max_tokens=5)))
    engine.update_weights(trained)
    oracle.assert_matches(trained, engine.infer(requests, rollout(max_tokens=5)))
    assert len(fallbacks(caplog)) == 1


def test_native_option_is_refused_for_a_model_that_falls_back(load):
    with pytest.raises(UnsupportedError, match=r"kv_cache_bytes, because Mamba"):
        load(models.tiny("mamba"), kv_cache_bytes=10**8)


def test_a_seed_means_the_same_on_both_backends(load, reference):
    requests, config = [request(5), request(40)], rollout(n=3, temperature=0.8, top_p=0.9)
    native, plain = (ids_of(load(reference, backend).infer(requests, config)) for backend in ("native", "transformers"))
    assert native == plain

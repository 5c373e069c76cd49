"""`deterministic` and `draft_model` outside the native backend: on their way to it, and where they are refused."""

import math
import shutil
from pathlib import Path

import pytest

import swiftlite
from infer_engines import registry
from infer_engines.backends.sglang.sampler_hook import RowByRow
from infer_engines.engine.invariance import check_invariance
from infer_engines.sampling.kernels import SamplingKernels
from swiftlite import InvalidRequestError, UnsupportedError, load_engine
from tests.integrations.generate.support import batch
from tests.support import drafts, models
from tests.support.engines import ids_of, probe, request, rollout
from tests.support.sampling import SEEDED, random_logits, sample_with, sampler_with
from tests.support.servers import served

ON = {"deterministic": True, "draft_model": "self", "num_speculative_tokens": 2}


@pytest.fixture(scope="module")
def model():
    return models.small()


@pytest.fixture(scope="module")
def engine(model):
    with load_engine(model, tokenizer=models.smol_tokenizer(), device="cpu", kv_cache_bytes=1 << 22, **ON) as engine:
        yield engine


@pytest.mark.parametrize("name", ON)
def test_backend_that_lacks_one_refuses_it(load, model, name):
    with pytest.raises(UnsupportedError, match=f"transformers backend does not support {name}"):
        load(model, "transformers", **{name: ON[name]})


def test_values_that_ask_for_nothing_work_on_any_backend(load, model):
    engine = load(model, "transformers", deterministic=False, draft_model=None, num_speculative_tokens=0)
    assert (engine.deterministic, engine.stats().acceptance_rate) == (False, None)


@pytest.mark.parametrize("options", [{"backend": "vllm"}, {"replicas": 2}])
def test_module_drafts_only_for_a_native_engine_in_this_process(checkpoint, model, options):
    with pytest.raises(UnsupportedError, match="module as draft_model"):
        load_engine(checkpoint, draft_model=model, **options)


def test_sglang_says_why_it_takes_no_draft(checkpoint):
    with pytest.raises(UnsupportedError, match=r"sglang.*draft_model.*seed"):
        load_engine(checkpoint, "sglang", draft_model=checkpoint)


@pytest.mark.parametrize(
    "options",
    [
        {"deterministic": "yes"},
        {"deterministic": 0},
        {"draft_model": ""},
        {"draft_model": True},
        {"num_speculative_tokens": 0, "draft_model": "self"},
        {"num_speculative_tokens": 1.5, "draft_model": "self"},
    ],
)
def test_bad_values(checkpoint, options):
    with pytest.raises(InvalidRequestError, match=f"{next(iter(options))} must be"):
        load_engine(checkpoint, **options)


def test_draft_folder_is_found_from_any_working_directory(tmp_path, monkeypatch, checkpoint):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint, "self")
    assert registry.features_in({"draft_model": Path("self")}) == {"draft_model": str(tmp_path / "self")}
    assert registry.features_in({"draft_model": "self"}) == {"draft_model": "self"}


def test_remote_engine_gets_what_the_server_has(load, engine, monkeypatch):
    drafts.force(monkeypatch)
    with served(engine) as server:
        assert load(server.url, "remote").deterministic
        for name, value in [("draft_model", "org/small"), ("num_speculative_tokens", 3)]:
            with pytest.raises(UnsupportedError, match=f"server runs with --{name} {ON[name]}"):
                load(server.url, "remote", **{name: value})
        remote = load(server.url, "remote", **ON)
        [there], [here] = (each.infer([request()], rollout(max_tokens=12)) for each in (remote, engine))
        assert there.choices == here.choices
        stats = engine.stats()
        assert (remote.stats(), stats.accepted_tokens > 0) == (stats, True)
        names = ("draft_tokens", "accepted_draft_tokens", "draft_acceptance_rate")
        assert [*map(server.metric, names)] == [stats.draft_tokens, stats.accepted_tokens, stats.acceptance_rate]


def test_remote_engine_refuses_what_the_server_lacks(load, model):
    with served(load(model, "transformers")) as server:
        for name, value in ON.items():
            with pytest.raises(UnsupportedError, match=f"started without --{name}"):
                load(server.url, "remote", **{name: value})
        assert not load(server.url, "remote", deterministic=False).deterministic
        assert math.isnan(server.metric("draft_acceptance_rate"))


def test_attached_model_never_falls_back_from_a_deterministic_engine(model, engine):
    with swiftlite.attach(model, engine):
        assert model.generate(**batch(), max_new_tokens=2).shape == (3, 11)
        with pytest.raises(UnsupportedError, match=r"num_beams.*deterministic=True"):
            model.generate(**batch(), max_new_tokens=2, num_beams=2)


def test_attach_passes_them_on_or_refuses_them():
    with swiftlite.attach(model := models.small(), kv_cache_bytes=1 << 22, **ON) as attached:
        assert attached.engine.core.features == ON
        with pytest.raises(UnsupportedError, match="deterministic=True"):
            model.generate(**batch(), max_new_tokens=2, num_beams=2)
    with pytest.raises(UnsupportedError, match="does not support deterministic"):
        swiftlite.attach(model, backend="transformers", deterministic=True)


def test_check_of_a_vendors_mode_passes_an_invariant_engine_and_leaves_it_as_it_was(engine):
    before = ids_of(probe(engine))
    check_invariance(engine)
    assert (probe(engine)[0].usage.cached_tokens, ids_of(probe(engine))) == (0, before)


def test_vendors_mode_that_does_not_hold_fails_the_load(load, model, monkeypatch):
    """The vendor is faked: it takes the option, and has the usual kernels of `model.generate`."""
    plain = registry.find_backend("transformers")

    def pretending(request, *, deterministic):
        return plain(request)

    monkeypatch.setattr(registry, "find_backend", lambda name: pretending)
    with pytest.raises(UnsupportedError, match="other logprobs in a batch"):
        load(model, "vllm", deterministic=True)


def test_sampling_row_by_row_draws_the_usual_tokens():
    logits, drawn = random_logits(len(SEEDED)), []
    for kernels in (RowByRow(), SamplingKernels()):
        samples = [sample_with(settings, seed) for seed, (settings, _) in enumerate(SEEDED)]
        drawn.append(sampler_with(kernels).advance(logits, samples))
    ours, usual = drawn
    assert [token.token_id for token in ours] == [token.token_id for token in usual]
    assert [token.logprob for token in ours] == pytest.approx([token.logprob for token in usual], abs=1e-5)

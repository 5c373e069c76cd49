"""Which decoder layers run whole in C, and that they and their lookalikes all give the model's own logprobs."""

import pytest
import torch

from infer_engines.backends.native.cpu.decoder_layer import FusedDecoderLayer
from tests.support import models, oracle
from tests.support.engines import probe


@pytest.fixture
def fused_layers(monkeypatch):
    """The indices of the layers that have run in C."""
    found, covers = set(), FusedDecoderLayer._covers

    def noting(self, *inputs, **options):
        if is_covered := covers(self, *inputs, **options):
            found.add(self._attention.layer_idx)
        return is_covered

    monkeypatch.setattr(FusedDecoderLayer, "_covers", noting)
    return found


@torch.no_grad()
def with_uneven_vectors(model):
    """A new model's norms are all ones and its biases all zeros, which would hide one that is mixed up."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.3 * torch.randn(parameter.shape, generator=generator)
    return model


@pytest.mark.parametrize(
    ("model_type", "changes", "fused"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, {0, 1}),
        ("qwen3", {}, {0, 1}),  # with norms of the queries and keys
        ("mistral", {"sliding_window": 20}, {0, 1}),
        ("smollm3", {"no_rope_layers": [1, 0], "pad_token_id": 0}, {0}),
        ("granite", {"residual_multiplier": 0.9}, set()),
        ("olmo2", {}, set()),  # whose norms come after
    ],
)
def test_only_the_usual_layers_are_fused(load, fused_layers, model_type, changes, fused):
    model = with_uneven_vectors(models.small(model_type, **changes))
    oracle.assert_matches(model, probe(load(model, kernels=True)))
    assert fused_layers == fused


def test_layer_keeps_its_loras(load, fused_layers):
    model = models.with_lora(models.small())
    oracle.assert_matches(model, probe(load(model, kernels=True)))
    assert fused_layers == {0, 1}


def clamped(forward):
    return lambda self, x, **options: forward(self, x, **options).clamp(-500, 500)


def by_position(forward):
    return lambda self, x, **options: forward(self, x, **options) * (1 + options["position_ids"][..., None] // 1000)


@pytest.mark.parametrize("change", [clamped, by_position])
def test_difference_that_a_short_sequence_hides_is_found(load, fused_layers, change):
    layer = (model := models.small()).model.layers[1]
    layer.__class__ = type("Changed", (type(layer),), {"forward": change(type(layer).forward)})
    oracle.assert_matches(model, probe(load(model, kernels=True)))
    assert fused_layers == {0}


@pytest.mark.parametrize("path", ["", "mlp", "input_layernorm"])
@pytest.mark.parametrize("is_buffer", [False, True])
def test_steering_vector_that_starts_at_zero_is_followed(load, fused_layers, path, is_buffer):
    module, vector = (model := models.small()).model.layers[0].get_submodule(path), torch.zeros(1)
    own = type(module).forward

    def of_a_part(self, x):
        return own(self, x) + self.steering

    def of_the_layer(self, x, **options):
        return own(self, x, **options) + self.steering

    module.__class__ = type("Steered", (type(module),), {"forward": of_a_part if path else of_the_layer})
    (module.register_buffer if is_buffer else module.__setattr__)("steering", vector)
    engine = load(model, kernels=True)
    vector += 1
    oracle.assert_matches(model, probe(engine))
    assert fused_layers == {1}


def test_hook_inside_a_layer_still_runs(load, fused_layers):
    model = models.small()
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda _, __, values: 2 * values)
    oracle.assert_matches(model, probe(load(model, kernels=True)))
    assert fused_layers == {1}

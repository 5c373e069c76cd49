"""The stand-in for `modelscope` takes the calls that the published package takes."""

import inspect

from tests.backends.contracts import Source
from tests.support.modelscope import VERSION, ModelScope


def test_stand_in_has_the_real_parameters():
    source = Source.of("modelscope", VERSION)
    real = source.signature("modelscope.hub.snapshot_download:snapshot_download").parameters
    _, *ours = inspect.signature(ModelScope.snapshot_download).parameters.values()
    positional = [each.name for each in ours if each.kind is not each.KEYWORD_ONLY]
    assert (list(real)[: len(positional)], {each.name for each in ours} - real.keys()) == (positional, set())
    assert "'hub.snapshot_download': ['snapshot_download'" in source.find("modelscope:_import_structure").text

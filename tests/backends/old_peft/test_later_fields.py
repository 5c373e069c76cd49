"""Old releases of peft only warn of a config field that they do not know, and compute another model."""

import pytest

from swiftlite import InvalidRequestError
from tests.conformance.test_adapters import edit_config
from tests.support.peft_folders import Case


@pytest.mark.parametrize("field", [{"ensure_weight_tying": True}, {"trainable_token_indices": [3]}], ids=str)
def test_field_that_would_be_ignored_is_refused(load, tmp_path, field):
    Case().save(tmp_path)
    edit_config(tmp_path / "adapter", **field)
    with pytest.raises(InvalidRequestError, match=rf"{next(iter(field))}.*upgrade"):
        load(str(tmp_path / "adapter"))

"""The comparison passes additions, and fails whatever could break a call."""

import pytest

from tests.release.signatures import assert_compatible

RELEASED = "a, b=1, *, c=2, d=3"


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b=1, *, c=2, d=3: None,
        lambda a, b=1, new=0, *, c=2, d=3: None,
        lambda a, b=1, *, c=2, new=0, d=3: None,
        lambda a, b=1, *, c=2, d=3, **new: None,
    ],
)
def test_an_addition_passes(function):
    assert_compatible(function, RELEASED)


BREAKING = {
    "removed": lambda a, b=1, *, c=2: None,
    "renamed": lambda x, b=1, *, c=2, d=3: None,
    "reordered": lambda a, b=1, *, d=3, c=2: None,
    "another default": lambda a, b=2, *, c=2, d=3: None,
    "no default": lambda a, b, *, c=2, d=3: None,
    "keyword-only": lambda a, *, b=1, c=2, d=3: None,
    "positional-only": lambda a, /, b=1, *, c=2, d=3: None,
    "new and required": lambda a, b=1, *, c=2, d=3, new: None,
    "moved by a new one": lambda a, new=0, b=1, *, c=2, d=3: None,
}


@pytest.mark.parametrize("change", BREAKING)
def test_a_breaking_change_fails(change):
    with pytest.raises(AssertionError):
        assert_compatible(BREAKING[change], RELEASED)

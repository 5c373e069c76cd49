import importlib
import os
import sys

import pytest

import patches
from patches import PatchError, catalog, registry
from patches.patch import in_range
from tests.patches import gadgets
from tests.patches.gadgets import HUNDRED, TEN, patch, plus


@pytest.fixture
def set_up(tmp_path, monkeypatch):
    """Installs `gadget`, and makes these patches the only ones."""

    def set_up(*known, version="1.5", source=gadgets.SOURCE):
        gadgets.install(tmp_path, version, source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(registry, "PATCHES", known)

    monkeypatch.setattr(registry, "_applied", {})
    before = dict(os.environ)
    yield set_up
    sys.modules.pop("gadget", None)
    for variable in (registry.INHERITED, "GADGET_MODE"):
        os.environ.pop(variable, None)
    os.environ.update(before)


def gadget():
    return importlib.import_module("gadget")


def states():
    return {status.name: status.state for status in patches.status()}


def assert_untouched():
    assert gadget().count() == 1
    assert "applied" not in states().values()
    assert not {"GADGET_MODE", registry.INHERITED} & os.environ.keys()


@pytest.mark.parametrize(
    ("versions", "inside", "outside"),
    [
        (
            ">=0.7.3,<0.7.4",
            ["0.7.3", "0.7.3.dev5+g1a2b3c", "0.7.3rc1", "0.7.3.post1", "0.7.3+cpu", "v0.7.3"],
            ["0.7.2", "0.7.2.post9", "0.7.4.dev1", "0.7.4rc1", "0.7.30", "1!0.7.3"],
        ),
        (
            ">=0.7.0.post2,<0.9",
            ["0.7.0.post2", "0.7.0.post2.dev1", "0.7.0.post3+cu118", "0.8.0"],
            ["0.7.0", "0.7.0.post1", "0.7.0rc1.post2", "0.9.0a1", "0.10.0"],
        ),
        (">=0.8", ["0.8.0rc2", "0.35.0", "1"], ["dev", "", "0.9.x", "main-1a2b3c"]),
    ],
)
def test_ranges(versions, inside, outside):
    assert [version for version in inside + outside if in_range(version, versions)] == inside


def test_applying_is_explicit_repeatable_and_reversible(set_up):
    set_up(TEN)
    original = gadget().count
    assert states() == {"ten": "needed"}
    for _ in range(2):
        assert_untouched()
        assert patches.apply("ten") == ["ten"]
        assert patches.apply("ten", "gadget") == []
        assert (gadget().count(), os.environ["GADGET_MODE"], states()) == (11, "safe", {"ten": "applied"})
        patches.revert("ten")
        patches.revert("ten")
        assert gadget().count is original


def test_a_name_takes_one_patch_and_a_package_takes_all(set_up):
    set_up(TEN, HUNDRED)
    assert patches.apply() == []
    assert patches.apply("hundred") == ["hundred"]
    assert patches.apply("gadget") == ["ten"]
    assert gadget().count() == 111
    patches.revert("gadget")
    assert_untouched()


@pytest.mark.parametrize("action", [patches.apply, patches.revert])
def test_an_unknown_name_is_an_error(set_up, action):
    set_up(TEN)
    with pytest.raises(PatchError, match="'tne': choose from gadget, ten"):
        action("ten", "tne")
    assert_untouched()


@pytest.mark.parametrize(
    ("version", "fields", "detail"),
    [
        ("1.1", {}, "gadget 1.1 is outside >=1.2,<2"),
        ("2.0.dev3", {}, "gadget 2.0.dev3 is outside"),
        ("nightly", {}, "'nightly', cannot be compared"),
        ("1.5", {"package": "no-such-gadget"}, "no-such-gadget is not installed"),
        ("1.5", {"unless": lambda: "there is no dial"}, "there is no dial"),
    ],
)
def test_a_patch_that_is_not_needed_does_nothing(set_up, version, fields, detail):
    set_up(patch("idle", wraps={"gadget:gone": plus(1)}, environment=TEN.environment, **fields), version=version)
    assert patches.apply("idle") == []
    [status] = patches.status()
    assert (status.state, status.reason) == ("not needed", "it miscounts")
    assert detail in status.detail
    assert "gadget" not in sys.modules
    assert_untouched()


def test_the_state_is_told_without_importing_the_package(set_up):
    set_up(TEN)
    assert patches.status()[0].detail == "gadget 1.5 is in >=1.2,<2"
    assert "gadget" not in sys.modules


@pytest.mark.parametrize(
    ("field", "symbol"),
    [
        ("wraps", "gadget:gone"),
        ("wraps", "gadget:Gadget.gone"),
        ("wraps", "gadget.gone:count"),
        ("needs", "gadget:Gone.make"),
        ("needs", "gadget.gone"),
        ("adds", "gadget:Gone.extra"),
    ],
)
def test_a_missing_symbol_is_a_clear_error_and_nothing_stays_on(set_up, field, symbol):
    set_up(TEN, patch("stale", **{field: (symbol,) if field == "needs" else {symbol: plus(1)}}))
    with pytest.raises(PatchError, match=f"the patch stale needs {symbol}, which gadget 1.5 does not provide"):
        patches.apply("gadget")
    assert_untouched()


def test_a_package_that_fails_as_it_is_imported_is_a_clear_error(set_up):
    set_up(TEN, source="raise OSError('libgadget.so: cannot open shared object file')")
    with pytest.raises(PatchError, match=r"the patch ten needs gadget:count.*libgadget\.so"):
        patches.apply("ten")
    assert "GADGET_MODE" not in os.environ


def test_an_interruption_halfway_undoes_this_call_alone(set_up):
    def interrupted(_):
        raise KeyboardInterrupt

    set_up(HUNDRED, TEN, patch("torn", wraps={"gadget:count": plus(1000), "gadget:Gadget.fixed": interrupted}))
    patches.apply("hundred")
    with pytest.raises(KeyboardInterrupt):
        patches.apply("gadget")
    assert (gadget().count(), os.environ[registry.INHERITED]) == (101, "hundred")
    assert "GADGET_MODE" not in os.environ


def test_a_block_takes_off_only_what_it_put_on(set_up):
    def fail_in_a_block():
        with patches.applied("gadget"):
            raise LookupError(gadget().count())

    set_up(TEN, HUNDRED)
    patches.apply("ten")
    with pytest.raises(LookupError, match="111"):
        fail_in_a_block()
    assert (gadget().count(), states()) == (11, {"ten": "applied", "hundred": "needed"})


def test_a_class_gets_back_exactly_what_it_had(set_up):
    wraps = {
        "gadget:Gadget.make": lambda make: classmethod(lambda cls: [make.__func__(cls)]),
        "gadget:Gadget.fixed": lambda fixed: staticmethod(plus(1)(fixed)),
        "gadget:Gadget.inherited": plus(2),
    }
    set_up(patch("members", wraps=wraps, adds={"gadget:Gadget.extra": 5}))
    kind = gadget().Gadget
    before = dict(vars(kind))
    with patches.applied("members"):
        assert (kind().make(), kind().fixed(), kind().inherited(), kind.extra) == ([kind], 2, 3, 5)
        assert gadget().Base().inherited() == 1
    assert dict(vars(kind)) == before


def test_a_variable_is_set_before_the_import_and_then_restored(set_up):
    set_up(TEN)
    os.environ["GADGET_MODE"] = "fast"
    with patches.applied("ten"):
        assert gadget().MODE_AT_IMPORT == "safe"
    assert os.environ["GADGET_MODE"] == "fast"


def test_what_a_patch_needs_is_imported_before_what_it_wraps(set_up, tmp_path):
    (tmp_path / "gadget_plugin.py").write_text("import os; os.environ['GADGET_MODE'] = 'plugged'")
    set_up(patch("ordered", wraps=TEN.wraps, needs=("gadget_plugin",)))
    patches.apply("ordered")
    del sys.modules["gadget_plugin"]
    assert gadget().MODE_AT_IMPORT == "plugged"


def test_reverting_never_drops_a_later_wrapper(set_up):
    set_up(TEN, HUNDRED)
    patches.apply("gadget")
    with pytest.raises(PatchError, match=r"ten cannot be reverted: .* gadget:count"):
        patches.revert("ten")
    gadget().count = plus(1000)(gadget().count)
    with pytest.raises(PatchError, match="hundred cannot be reverted"):
        patches.revert("gadget")
    assert (gadget().count(), set(states().values())) == (1111, {"applied"})


def test_a_package_that_applies_patches_as_it_is_imported_gets_each_once(set_up):
    set_up(TEN, HUNDRED, source=gadgets.SOURCE + "import patches; patches.apply('hundred')")
    patches.apply("gadget")
    assert gadget().count() == 111


def test_a_worker_that_applies_a_patch_of_its_own_first_still_inherits(set_up):
    set_up(TEN, HUNDRED)
    os.environ[registry.INHERITED] = "ten"
    patches.apply("hundred")
    patches.apply_inherited()
    assert gadget().count() == 111


def test_each_of_our_patches_says_what_it_is():
    assert len({entry.name for entry in catalog.PATCHES}) == len(catalog.PATCHES)
    for entry in catalog.PATCHES:
        assert entry.name.split() == [entry.name]  # they travel to workers as words
        assert entry.reason
        assert entry.wraps or entry.adds or entry.environment
        assert not in_range("0", entry.versions)

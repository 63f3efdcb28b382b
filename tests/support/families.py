"""Gathers the traits of every folder in `tests/families`. Tests choose their subjects by those."""

from importlib import import_module
from pathlib import Path

import pytest

from omnibus_services.registry import FAMILIES

FOLDER = Path(__file__).parents[1] / "families"
_MODULES = [
    import_module(f"tests.families.{file.parent.name}.traits") for file in sorted(FOLDER.glob("*/traits.py"))
]
_ORDER = [family.name for family in FAMILIES]


def _rank(kind):
    """The first kind with a head and a codec stands for the others, so the slow guided ones come last."""
    return kind.step_rows, _ORDER.index(kind.family)


def _merge(name):
    entries = [entry for module in _MODULES for entry in getattr(module, name, {}).items()]
    assert len(dict(entries)) == len(entries), f"Two families' {name} share a key."
    return dict(entries)


KINDS = sorted((kind for module in _MODULES for kind in module.KINDS), key=_rank)
CASES, BROKEN, PUBLISHED = map(_merge, ("CASES", "BROKEN", "PUBLISHED"))
BY_NAME = {kind.name: kind for kind in KINDS}


def having(trait, kinds=KINDS):
    return [kind for kind in kinds if getattr(kind, trait)]


def one_of_each(*traits, among):
    """Return the first kind with each combination of the traits' values."""
    chosen = {}
    for kind in among:
        chosen.setdefault(tuple(getattr(kind, trait) for trait in traits), kind)
    return list(chosen.values())


def each_kind(kinds, slow=()):
    """Parametrize a test's `kind`. An empty selection is a mistake, which pytest would only skip."""
    assert kinds

    def param(kind):
        marks = [pytest.mark.real_weights] if kind.real_weights else []
        if kind in slow:
            marks.append(pytest.mark.slow)
        return pytest.param(kind, id=kind.name, marks=marks)

    return pytest.mark.parametrize("kind", list(map(param, kinds)))


def each_head_and_codec(kinds):
    """Parametrize a property of the engine. Only the first kind with each head and codec is not `slow`."""
    return each_kind(kinds, slow=set(kinds) - set(one_of_each("head", "codec", among=kinds)))


FRAME_KINDS = having("head")
CLONERS = having("reference_rate")
# A property of a family's own code is tested on each of these, which between them have every network.
NETWORKS = one_of_each("family", "head", among=FRAME_KINDS)
# These are the same networks, in a variant with a voice of its own where there is one.
VOICED_NETWORKS = one_of_each("family", "head", among=sorted(FRAME_KINDS, key=lambda k: k.needs_reference))
# These have each combination of head and codec.
REPRESENTATIVES = one_of_each("head", "codec", among=FRAME_KINDS)

"""What the tests of every family need to know of Piper."""

from tests.support.traits import Traits

KINDS = (
    Traits(name="Piper", family="piper", build=lambda _: "piper", real_weights=True, sample_rate=22_050),
)

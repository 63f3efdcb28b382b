"""What the tests of every family need to know of Kokoro."""

from tests.support.checkpoints import kokoro
from tests.support.traits import Traits

KINDS = (
    Traits(name="Kokoro", family="kokoro", build=kokoro.checkpoint, real_weights=True, sample_rate=24_000),
)

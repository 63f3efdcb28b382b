"""Inputs for property tests and fuzzing. FUZZ_EXAMPLES sets how many each tries, and unseeds them."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

settings.register_profile(
    "omnibus",
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)),
    derandomize="FUZZ_EXAMPLES" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("omnibus")
SETTINGS = settings.get_profile("omnibus")


def made_of(*words):
    """Draw text that is dense in what a parser looks for."""
    return st.lists(st.sampled_from(words) | st.text(max_size=3), max_size=25).map("".join)


def mutated(*samples):
    """Draw a valid file with some bytes changed, added or cut."""

    def apply(sample, edits):
        data = bytearray(sample)
        for at, length, new in edits:
            data[at % len(sample) : at % len(sample) + length] = new
        return bytes(data)

    edit = st.tuples(
        st.integers(0, 200) | st.integers(0, 10**6),
        st.sampled_from([0, 1, 1, 4, 10**6]),
        st.binary(max_size=4),
    )
    return st.builds(apply, st.sampled_from(samples), st.lists(edit, min_size=1, max_size=4))


_MARKS = '. ! ? , ; … 。 ， ) " Dr. No. J. 3.5 1, $ € % ° : / - – 0 00 12 31 99 1999 ٣ ² th s am pm km May'
_LAYOUT = (" ", " ", "\n", "\n\n", "- ", "# ", "|", "```", "**", "[", "](", "<b>", "&amp;", "> ")
prose = made_of(*_MARKS.split(), *_LAYOUT, "word", "Word", "9" * 40)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


def shaped_like(example):
    """Draw the example with any of its parts missing or of another kind."""
    if isinstance(example, dict):
        usual = st.fixed_dictionaries({key: shaped_like(value) for key, value in example.items()})
        usual = st.builds(
            lambda whole, key: {k: v for k, v in whole.items() if k != key},
            usual,
            st.sampled_from([*example, *[None] * 9]),
        )
    elif isinstance(example, list):
        usual = st.tuples(*map(shaped_like, example)).map(list)
    else:
        usual = st.just(example)
    return st.integers(0, 11).flatmap(lambda roll: usual if roll < 11 else values)

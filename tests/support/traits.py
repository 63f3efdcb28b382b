"""The records with which a folder of `tests/families` describes its family, in its `traits.py`.

That module has `KINDS`, a `Traits` for each kind of checkpoint. A frame model's also has these:

- `CASES` maps the name of each recorded waveform to the name of a kind and a request.
- `BROKEN` maps some cases to tensors, in each of which that case must notice a fault.
- `PUBLISHED` maps the name of a kind to its `Published`, if any of its published files are known.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from tests.support.reference_audio import make_reference_audio

# These are parts of the cases' requests.
SEEDED = {"input": "Good day to you.", "max_new_tokens": 8, "seed": 5}
COLD = {"input": "Good day to you.", "max_new_tokens": 16, "extra_params": {"temperature": 0}}
WHOLE = {"max_new_tokens": 150}  # Each model stops before this limit.
DRAWN = SEEDED | {"max_new_tokens": 16}


def clip(rate, seconds=1.3, hiss=0):
    return {"ref_audio": make_reference_audio(rate, seconds, hiss=hiss), "ref_text": "Ah."}


class Head(Enum):
    """The ways in which a decode step turns the backbone's hidden state into a frame."""

    SINGLE_TOKEN = auto()
    DELAY_PATTERN = auto()
    DEPTH_TRANSFORMER = auto()
    FLOW = auto()


class Codec(Enum):
    """The ways in which a codec streams."""

    CAUSAL = auto()
    LOOKAHEAD = auto()
    TOKEN2WAV = auto()
    SENTENCE = auto()  # Its flow attends to the future, so it decodes a sentence at a time.


@dataclass(frozen=True, kw_only=True)
class Traits:
    name: str
    family: str  # This is its name in the registry.
    build: Callable  # This writes a checkpoint into a folder, and returns the source to serve.
    real_weights: bool = False  # Otherwise `build` draws random weights, and takes `size` and `ends`.
    sample_rate: int

    # A family that does not generate frame by frame has no head and no codec.
    head: Head | None = None
    codec: Codec | None = None
    frame_rate: float | None = None
    step_width: int | None = None  # A decode step returns this many values after its finish flag.
    step_rows: int = 1  # A request takes this many rows of a decode step: two if it is guided by default.
    first_chunk_frames: int = 1
    length_step: int = 0  # If a frame is no whole number of samples, a segment is cut to a multiple of this.
    # A clone's codec starts from this many of the reference's last frames, rather than from silence.
    codec_context_frames: int = 0
    # With these lengths, some of eight staggered requests reach the codec in the same call.
    batch_frames: tuple[int, ...] = tuple(range(4, 12))

    reference_rate: int | None = None  # It clones from reference audio at this rate.
    needs_reference: bool = False  # It has no voice of its own.
    voices: tuple[str, ...] = ()  # A kind that cannot clone is tested with two built-in voices.
    designs_voice: bool = False  # It samples a new voice from a description.
    reads_transcript: bool = True  # `ref_text` is part of its prompt.
    reads_instructions: bool = True  # If `ref_text` is not, `instructions` are.
    required_fields: tuple[tuple[str, str], ...] = ()  # Every request needs these, with such values.
    any_language: bool = False
    codes_profile_type: str | None = None  # This is the `model_type` of profiles that hold only codes.
    tagged_text: str | None = None  # These are tags of its own, with digits or capitals inside.
    lasting_tags: tuple[str, ...] = ()  # These are three values of a tag that holds until the next.
    passing_tag: str = ""  # This tag acts only where it stands.

    library: str | None = None  # This module of tests/families runs its reference implementation.
    in_transformers: bool = False  # That implementation is transformers' own `generate`.
    http_case: str | None = None  # This recorded case is also sent through HTTP.
    billions: float | None = None  # It has this many parameters at `size="real"`, if `build` has that size.
    repositories: tuple[str, ...] = ()  # These hold its published weights.
    # Each part that is published apart has its path in a folder, its repository, and its path in that.
    published_apart: tuple[tuple[str, str, str], ...] = ()
    # This gives what is compared between dtypes, from the codec, if its samples would not do.
    codec_output: Callable | None = None
    subfolders: tuple[str, ...] = ()  # These parts of a checkpoint hold its configs and weights.
    cached_file: str = "config.json"  # This file shows that a repository has been downloaded.

    @property
    def codec_uses_graphs(self):
        """A flow's pass grows with its stream, so it has no fixed shape to capture."""
        return self.codec not in (Codec.TOKEN2WAV, Codec.SENTENCE)


@dataclass(frozen=True)
class Published:
    configs: dict  # Each file of the checkpoint maps to its published copy.
    fingerprints: dict = field(default_factory=dict)  # Each file of weights maps to its key and its dtype.
    size: str = "real"

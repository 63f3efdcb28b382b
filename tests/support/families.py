"""One record of traits for each kind of TTS checkpoint. Tests choose their subjects by these traits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

import pytest

from tests.support.checkpoints import (
    cosyvoice3,
    fish_speech,
    higgs,
    kokoro,
    ming_tts,
    moss_tts,
    qwen3_tts,
    voxcpm2,
    voxtral_tts,
)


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
    first_chunk_frames: int = 1
    # A clone's codec starts from this many of the reference's last frames, rather than from silence.
    codec_context_frames: int = 0
    # With these lengths, some of eight staggered requests reach the codec in the same call.
    batch_frames: tuple[int, ...] = tuple(range(4, 12))

    reference_rate: int | None = None  # It clones from reference audio at this rate.
    needs_reference: bool = False  # It has no voice of its own.
    voices: tuple[str, ...] = ()  # A kind that cannot clone is tested with two built-in voices.
    designs_voice: bool = False  # It samples a new voice from a description.
    reads_transcript: bool = True  # `ref_text` is part of its prompt.
    any_language: bool = False
    codes_profile_type: str | None = None  # This is the `model_type` of profiles that hold only codes.
    tagged_text: str | None = None  # These are tags of its own, with digits or capitals inside.
    lasting_tags: tuple[str, ...] = ()  # These are three values of a tag that holds until the next.
    passing_tag: str = ""  # This tag acts only where it stands.

    library: str | None = None  # This module of tests/parity/libraries runs its reference implementation.
    in_transformers: bool = False  # That implementation is transformers' own `generate`.
    http_case: str | None = None  # This recorded case is also sent through HTTP.
    billions: float | None = None  # It has this many parameters at `size="real"`, if `build` has that size.
    repositories: tuple[str, ...] = ()  # These hold its published weights.
    # A codec that is published apart has this repository, and this subfolder in it.
    codec_repository: tuple[str, str] | None = None
    cached_file: str = "config.json"  # This file shows that a repository has been downloaded.

    @property
    def codec_uses_graphs(self):
        """A token-to-wav pass grows with its stream, so it has no fixed shape to capture."""
        return self.codec is not Codec.TOKEN2WAV


def _qwen3_tts(task, sizes, **traits):
    return Traits(
        name=task,
        family="qwen3-tts",
        build=partial(qwen3_tts.checkpoint, task=task),
        sample_rate=24_000,
        head=Head.DEPTH_TRANSFORMER,
        codec=Codec.CAUSAL,
        frame_rate=12.5,
        step_width=16,
        library="qwen3_tts",
        repositories=tuple(f"Qwen/Qwen3-TTS-12Hz-{size}-{task}" for size in sizes),
        **traits,
    )


_HIGGS_V2 = Traits(
    name="Higgs v2",
    family="higgs-v2",
    build=higgs.v2_checkpoint,
    sample_rate=24_000,
    head=Head.DELAY_PATTERN,
    codec=Codec.LOOKAHEAD,
    frame_rate=25,
    step_width=8,
    batch_frames=(16,) * 8,
    reference_rate=24_000,
    codes_profile_type="higgs_audio_v2",
    library="higgs_v2",
    in_transformers=True,
    http_case="Higgs v2, a clone",
    billions=6.0,
    repositories=("bosonai/higgs-audio-v2-generation-3B-base",),
    codec_repository=("k2-fsa/OmniVoice", "audio_tokenizer"),
)
_MOSS_DELAY = Traits(
    name="MOSS delay",
    family="moss-tts",
    build=partial(moss_tts.checkpoint, variant="delay"),
    sample_rate=24_000,
    head=Head.DELAY_PATTERN,
    codec=Codec.CAUSAL,
    frame_rate=12.5,
    step_width=7,
    reference_rate=24_000,
    designs_voice=True,
    reads_transcript=False,
    codes_profile_type="moss_tts",
    library="moss_tts",
    http_case="MOSS delay, a clone",
    billions=10.3,
    repositories=("OpenMOSS-Team/MOSS-TTS-v1.5",),
    codec_repository=("OpenMOSS-Team/MOSS-Audio-Tokenizer", ""),
)

KINDS = (
    Traits(name="Piper", family="piper", build=lambda _: "piper", real_weights=True, sample_rate=22_050),
    Traits(name="Kokoro", family="kokoro", build=kokoro.checkpoint, real_weights=True, sample_rate=24_000),
    _qwen3_tts(
        "Base",
        ("1.7B", "0.6B"),
        codec_context_frames=99,
        reference_rate=24_000,
        needs_reference=True,
        http_case="a clone",
    ),
    _qwen3_tts("CustomVoice", ("1.7B", "0.6B"), voices=("serena", "ryan")),
    _qwen3_tts("VoiceDesign", ("1.7B",), designs_voice=True),
    Traits(
        name="VoxCPM2",
        family="voxcpm2",
        build=voxcpm2.checkpoint,
        sample_rate=48_000,
        head=Head.FLOW,
        codec=Codec.CAUSAL,
        frame_rate=6.25,
        step_width=32,
        codec_context_frames=3,
        reference_rate=16_000,
        designs_voice=True,
        library="voxcpm2",
        http_case="a continuation",
        repositories=("openbmb/VoxCPM2",),
    ),
    _HIGGS_V2,
    replace(
        _HIGGS_V2,
        name="Higgs v3",
        family="higgs-v3",
        build=higgs.v3_checkpoint,
        any_language=True,
        codes_profile_type="higgs_audio_v3",
        tagged_text="<|prosody:speed_very_slow|><|sfx:2_claps|>",
        lasting_tags=("<|emotion:awe|>", "<|emotion:anger|>", "<|emotion:fear|>"),
        passing_tag="<|sfx:sigh|>",
        library="higgs_v3",
        in_transformers=False,
        http_case="Higgs v3, a clone",
        billions=4.2,
        repositories=("bosonai/higgs-audio-v3-tts-4b",),
        codec_repository=None,
    ),
    Traits(
        name="Voxtral TTS",
        family="voxtral-tts",
        build=voxtral_tts.checkpoint,
        sample_rate=24_000,
        head=Head.FLOW,
        codec=Codec.CAUSAL,
        frame_rate=12.5,
        step_width=7,
        voices=("casual_female", "fr_male"),
        library="voxtral_tts",
        http_case="Voxtral, guided",
        billions=4.0,
        repositories=("mistralai/Voxtral-4B-TTS-2603",),
        cached_file="params.json",
    ),
    Traits(
        name="Ming TTS",
        family="ming-tts",
        build=ming_tts.checkpoint,
        sample_rate=44_100,
        head=Head.FLOW,
        codec=Codec.LOOKAHEAD,
        frame_rate=12.5,
        step_width=32,
        first_chunk_frames=3,  # This is a patch of four, less the codec's lookahead.
        batch_frames=tuple(range(14, 46, 4)),
        reference_rate=44_100,
        designs_voice=True,
        library="ming_tts",
        http_case="Ming, a clone",
        billions=1.5,
        repositories=("inclusionAI/Ming-omni-tts-0.5B",),
    ),
    Traits(
        name="Fish Speech",
        family="fish-speech",
        build=fish_speech.checkpoint,
        sample_rate=44_100,
        head=Head.DEPTH_TRANSFORMER,
        codec=Codec.CAUSAL,
        frame_rate=44_100 / 2048,
        step_width=10,
        reference_rate=44_100,
        any_language=True,
        codes_profile_type="fish_speech",
        tagged_text="<|speaker:1|> <|phoneme_start|>EY1 T<|phoneme_end|>",
        lasting_tags=("<|speaker:0|>", "<|speaker:1|>", "<|speaker:0|>"),
        library="fish_speech",
        http_case="Fish, a clone",
        billions=5.0,
        repositories=("fishaudio/s2-pro",),
    ),
    _MOSS_DELAY,
    replace(
        _MOSS_DELAY,
        name="MOSS local",
        build=partial(moss_tts.checkpoint, variant="local"),
        sample_rate=48_000,
        head=Head.DEPTH_TRANSFORMER,
        step_width=4,
        reference_rate=48_000,
        tagged_text="[pause 3.2s]",
        http_case=None,
        billions=6.7,
        repositories=("OpenMOSS-Team/MOSS-TTS-Local-Transformer-v1.5",),
        codec_repository=None,
    ),
    Traits(
        name="CosyVoice3",
        family="cosyvoice3",
        build=cosyvoice3.checkpoint,
        sample_rate=24_000,
        head=Head.SINGLE_TOKEN,
        codec=Codec.TOKEN2WAV,
        frame_rate=25,
        step_width=1,
        first_chunk_frames=15,  # This is the rest of a block after the reference, less the lookahead.
        batch_frames=tuple(range(12, 4, -1)),  # Its streams share a codec call when they end together.
        reference_rate=24_000,
        needs_reference=True,
        tagged_text="<strong>[EY1][T]</strong>",
        library="cosyvoice3",
        http_case="CosyVoice3, tags",
        billions=1.0,
        repositories=("FunAudioLLM/Fun-CosyVoice3-0.5B-2512",),
        cached_file="llm.pt",
    ),
)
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

"""What the families that speak frame by frame share: segments, one steady voice, limits and warm-up."""

import re
import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import transformers
from cachetools import LRUCache
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError
from safetensors.torch import load_file

from omnibus.errors import Model, OmnibusError, invalid_field, listed, quoted
from omnibus.protocol.frames import End, Usage
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import Frame, Primed
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.kvcache.sizing import fitted
from omnibus_services.engine.loading.device import Placement, guarded, place, seeded
from omnibus_services.engine.loading.weights import quieten
from omnibus_services.engine.runner.speech_engine import FrameEngine, Spoken, Utterance
from omnibus_services.engine.sampling import Sampling
from omnibus_services.engine.transformer import Layout
from omnibus_services.runtime.jobs import Call, Job, Listener, result_alone, run_alone
from omnibus_services.spec import ModelSpec, loading
from omnibus_services.text.languages import language_code
from omnibus_services.tts.adapter import TTSAdapter
from omnibus_services.tts.frame_options import FrameOptions, ProfileOptions
from omnibus_services.tts.profiles import Profile, load_profiles
from omnibus_services.tts.script import SEGMENT_BYTES, Script
from omnibus_services.tts.voice_continuity import Opening
from omnibus_services.voices.voice import Voice

CPU_SLOTS, GPU_SLOTS = 8, 64
_ENOUGH_TO_CLONE_SECONDS = 5
_OPENING_SEGMENTS_KEPT = 128

Position = tuple[int, tuple[int, ...]]  # of a prompt: a token, and a code of each book
Adapter = TypeVar("Adapter", bound="FrameAdapter")


class FrameAdapter(TTSAdapter):
    settings: BaseModel  # the defaults, which `extra_params` override
    lasting_tags: tuple[str, ...] = ()  # a pattern for each kind of tag that holds until the next of its kind
    resumes_codec = False  # whether `features_of` needs the codec's state, which can be large

    def __init__(self, engine: FrameEngine) -> None:
        self.engine = engine
        self.max_jobs = engine.slots
        self._openings: LRUCache[tuple[str, ...], Spoken] = LRUCache(_OPENING_SEGMENTS_KEPT)

    @abstractmethod
    def utterance(
        self, request: SpeechRequest, voice: Voice, text: str, chance: torch.Generator
    ) -> Utterance:
        """One segment."""

    def invents(self, voice: Voice) -> bool:
        """Whether the model would make this voice up anew for each segment."""
        return False

    def features_of(self, frames: list[Frame], codec_state: Primed) -> Generator[Call, Any, Any]:
        """What a model that invents has said, as the reference for what it says next."""
        yield from ()
        return np.array(frames)

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        overridden(self.settings, request)
        if request.opening and request.seed is None:
            raise invalid_field("seed", "Beside `opening`, send the seed that it was spoken with.")

    def limit_for(self, text: str) -> int:
        """Frames, where the makers name no limit: three times what the text needs in any script, and 10 s."""
        return round(self.engine.frame_rate * (10 + len(text.encode()) / 5))

    def language(self, request: SpeechRequest, voice: Voice) -> str:
        """Where it is undetermined, the model reads numbers by itself."""
        return language_code(request.language) or "und"

    def sample_rate(self, voice: Voice) -> int:
        return self.engine.sample_rate

    def speak(self, request: SpeechRequest, voice: Voice, script: Script, listener: Listener) -> Job:
        return guarded(self._speak(request, voice, script, listener), "Lower the model's max_batch.")

    def _speak(self, request: SpeechRequest, voice: Voice, script: Script, listener: Listener) -> Job:
        chance, cap = seeded(request.seed), request.max_new_tokens
        opening = Opening(self.engine.frame_rate * _ENOUGH_TO_CLONE_SECONDS if self.invents(voice) else 0)
        if opening.is_short and request.opening:
            for piece in request.opening:
                voice = yield from self._recall(request, voice, opening, piece, listener)
            listener.dry_at = None  # nothing of that was heard
        tokens = frames = 0
        cut, text = False, ""
        while passage := (yield from script.next_passage(SEGMENT_BYTES)):
            if frames == cap:
                cut = True
                break
            text = self._still_in_force(text, passage) + passage
            voice = yield from self._cloned(voice, opening)
            utterance = self._checked(request, voice, self.utterance(request, voice, text, chance))
            first_chunk = 1 if frames else request.initial_codec_chunk_frames or 1
            spoken = yield from self.engine.speak(
                replace(utterance, limit=cap - frames) if cap else utterance,
                listener,
                first_chunk,
                opening.is_short and self.resumes_codec,
            )
            tokens, frames = tokens + len(utterance.keys) + 1, frames + len(spoken.frames)
            cut |= spoken.cut  # the rest of the text is still worth hearing
            if opening.is_short:
                if request.seed is not None:
                    self._openings[opening.key(request, text)] = spoken
                opening.add(text, spoken)
        yield End(
            finish_reason="length" if cut else "stop", usage=Usage(input_tokens=tokens, output_tokens=frames)
        )

    def _cloned(self, voice: Voice, opening: Opening) -> Generator[Call, Any, Voice]:
        if opening.state:
            features = yield from self.features_of(opening.frames, opening.state)
            voice, opening.state = replace(voice, features=features, ref_text=opening.text), None
        return voice

    def _recall(
        self, request: SpeechRequest, voice: Voice, opening: Opening, piece: str, listener: Listener
    ) -> Generator[Any, Any, Voice]:
        """Adds what an earlier request said to the opening. What this worker lacks, it says again unheard."""
        script, chance = self.script(request, voice, piece), seeded(request.seed)
        while opening.is_short and (text := (yield from script.next_passage(SEGMENT_BYTES))):
            if (spoken := self._openings.get(key := opening.key(request, text))) is None:
                voice = yield from self._cloned(voice, opening)
                try:
                    utterance = self._checked(request, voice, self.utterance(request, voice, text, chance))
                except OmnibusError:  # as its own request was told
                    break
                utterance = replace(utterance, limit=request.max_new_tokens or utterance.limit)
                spoken = yield from self.engine.speak(utterance, listener, 1, self.resumes_codec, False)
                self._openings[key] = spoken
            opening.add(text, spoken)
        return voice

    def _still_in_force(self, before: str, passage: str) -> str:
        """Each segment is a prompt of its own, so it must be told again."""
        opening = re.match(rf"(?:\s*(?:{self.tags}))*", passage)
        kinds = (kind for kind in self.lasting_tags if not (opening and re.search(kind, opening[0])))
        return "".join(tag for kind in kinds for tag in re.findall(kind, before)[-1:])

    def _checked(self, request: SpeechRequest, voice: Voice, utterance: Utterance) -> Utterance:
        if (length := len(utterance.keys)) > self.engine.context * 3 // 4:
            sizes = {"input": SEGMENT_BYTES, "instructions": len((request.instructions or "").encode())}
            sizes["ref_text"] = len((voice.ref_text or "").encode())
            raise invalid_field(
                max(sizes, key=lambda field: sizes[field]),
                f"The prompt takes {length} of the model's {self.engine.context} positions, which leaves too "
                "few for speech. Shorten it, or raise the model's max_context.",
            )
        return replace(utterance, keys=[(voice.key, utterance.keys[0]), *utterance.keys[1:]])

    def warm_up(self, voice: Voice) -> None:
        if self.cloner:
            hiss = np.random.default_rng(0).uniform(-0.1, 0.1, self.cloner.sample_rate).astype(np.float32)
            mode = self.cloner.mode(SpeechRequest(input=""), Voice(ref_text="Hello."))
            result_alone(self.cloner.encode(self.cloner.heard(hiss), mode))
        for text, frames in (("Warming up.", 3), ("Ready.", 1)):
            started = time.monotonic()
            run_alone(
                self.speak(SpeechRequest(input=text, max_new_tokens=frames), voice, Script(text), Listener())
            )
        # Those who are listening need only outlast a newcomer's start.
        self.headroom = min(self.headroom, 2 * (time.monotonic() - started))


def most_slots(placement: Placement, options: FrameOptions) -> int:
    return options.max_batch or (CPU_SLOTS if placement.device.type == "cpu" else GPU_SLOTS)


def cache_size(layout: Layout, placement: Placement, options: FrameOptions) -> tuple[int, int]:
    """Its slots, and the positions of each."""
    slots = most_slots(placement, options)
    return fitted(layout, placement, slots, options.max_context, options.cache_megabytes, shrink=False)


def new_cache(layout: Layout, placement: Placement, options: FrameOptions) -> KVCache:
    slots, context = cache_size(layout, placement, options)
    return KVCache(placement, slots, layout.layers, layout.shared_heads, context, layout.head_size)


def columns(positions: Sequence[Sequence[Any]]) -> list[torch.Tensor]:
    """As a model's `read` takes them."""
    return [torch.from_numpy(np.array(column)) for column in zip(*positions, strict=True)]


def latest_meanings(rows: list[Frame], count: int) -> NDArray[np.int64]:
    """The first book's last codes, [count, 1], behind -1 while there are too few."""
    return np.array(([[-1]] * count + [row[:1] for row in rows[-count:]])[-count:], np.int64)


def warmed_up(
    kind: Callable[..., Adapter], spec: ModelSpec, folder: Path, options: type[FrameOptions], title: str
) -> Adapter:
    """A family's `load`. Its adapter takes a name, the checkpoint's folder, a placement and its options."""
    quieten(transformers)
    with loading(folder, title):
        adapter = kind(
            spec.source, folder, place(spec, gpu_dtype=torch.bfloat16), options.model_validate(spec.options)
        )
    adapter.warm_up(Voice(next(iter(adapter.capabilities.supported_speakers), None)))
    return adapter


class Drawing(BaseModel, allow_inf_nan=False):
    """The usual settings of a head that samples."""

    temperature: float = Field(ge=0, le=2)
    top_k: int = Field(ge=-1, le=2**20)
    top_p: float = Field(gt=0, le=1)

    def rows(self, count: int, chance: torch.Generator) -> NDArray[np.float32]:
        """For so many draws of a `Sampler`."""
        rows = np.array(
            [Sampling(self.temperature, self.top_k, self.top_p, seed=0).row(0)] * count, np.float32
        )
        rows[:, -1] = torch.rand(count, generator=chance).numpy()
        return rows

    def twice(
        self, count: int, chance: torch.Generator, top_k: int = 0, top_p: float = 1
    ) -> NDArray[np.float32]:
        """For `draw_unworn`. The second draw is from the model's own odds, unless the first was greedy."""
        again = Drawing(temperature=1 if self.temperature else 0, top_k=top_k, top_p=top_p)
        return np.stack([self.rows(count, chance), again.rows(count, chance)])


def precomputed(
    options: ProfileOptions, model_type: str, validate: Callable[[Profile], Voice]
) -> dict[str, Voice]:
    def read(path: Path) -> dict[str, NDArray[Any]]:  # by torch, since numpy has no bfloat16
        return {name: tensor.float().numpy() for name, tensor in load_file(path).items()}

    folder = options.custom_voice_dir
    return load_profiles(folder, model_type, validate, read) if folder else {}


def overridden(defaults: Model, request: SpeechRequest) -> Model:
    """A family's settings, with the request's `extra_params` in place of the checkpoint's."""
    schema, given = type(defaults), {k: v for k, v in request.extra_params.items() if v is not None}
    for key in given.keys() - schema.model_fields.keys():
        raise invalid_field(
            "extra_params", f"There is no {quoted(key)}. The keys: {listed(schema.model_fields)}."
        )
    try:
        return schema.model_validate(defaults.model_dump() | given)
    except ValidationError as error:
        first = error.errors()[0]
        raise invalid_field("extra_params", f"{first['loc'][0]}: {first['msg']}.") from None

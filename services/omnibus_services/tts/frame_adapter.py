"""What the families that speak frame by frame share: segments, one steady voice, limits and warm-up."""

import re
import time
from abc import abstractmethod
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from pydantic import BaseModel

from omnibus.errors import OmnibusError, invalid_field
from omnibus.protocol.frames import End, Usage
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import CodecFrame, CodecState
from omnibus_services.engine.loading.device import guard_device, make_generator
from omnibus_services.engine.runner.speech_engine import SpeechEngine, SpeechOutput, Utterance
from omnibus_services.runtime.jobs import Call, Job, Listener, run_inline, run_inline_for_result
from omnibus_services.text.languages import language_code
from omnibus_services.text.stream import SEGMENT_BYTES
from omnibus_services.tts.adapter import TTSAdapter
from omnibus_services.tts.sampling_params import apply_extra_params
from omnibus_services.tts.script import Script
from omnibus_services.tts.voice_continuity import Opening
from omnibus_services.voices.voice import Voice

_ENOUGH_TO_CLONE_SECONDS = 5
_OPENING_SEGMENTS_KEPT = 128


class FrameAdapter(TTSAdapter):
    settings: BaseModel  # the defaults, which `extra_params` override
    lasting_tags: tuple[str, ...] = ()  # a pattern for each kind of tag that holds until the next of its kind
    resumes_codec = False  # whether `features_of` needs the codec's state, which can be large

    def __init__(self, engine: SpeechEngine) -> None:
        self.engine = engine
        self.max_jobs = engine.num_slots
        self._openings: LRUCache[tuple[str, ...], SpeechOutput] = LRUCache(_OPENING_SEGMENTS_KEPT)

    @abstractmethod
    def utterance(
        self, request: SpeechRequest, voice: Voice, text: str, generator: torch.Generator
    ) -> Utterance:
        """One segment."""

    def is_unconditioned(self, voice: Voice) -> bool:
        """Whether the model would make this voice up anew for each segment."""
        return False

    def features_of(self, frames: list[CodecFrame], codec_state: CodecState) -> Generator[Call, Any, Any]:
        """What a model that invents has said, as the reference for what it says next."""
        yield from ()
        return np.array(frames)

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        apply_extra_params(self.settings, request)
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
        return guard_device(self._speak(request, voice, script, listener), "Lower the model's max_batch.")

    def _speak(self, request: SpeechRequest, voice: Voice, script: Script, listener: Listener) -> Job:
        generator, cap = make_generator(request.seed), request.max_new_tokens
        opening = Opening(
            self.engine.frame_rate * _ENOUGH_TO_CLONE_SECONDS if self.is_unconditioned(voice) else 0
        )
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
            utterance = self._checked(request, voice, self.utterance(request, voice, text, generator))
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
        script, generator = self.script(request, voice, piece), make_generator(request.seed)
        while opening.is_short and (text := (yield from script.next_passage(SEGMENT_BYTES))):
            if (spoken := self._openings.get(key := opening.key(request, text))) is None:
                voice = yield from self._cloned(voice, opening)
                try:
                    utterance = self._checked(request, voice, self.utterance(request, voice, text, generator))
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
            run_inline_for_result(self.cloner.encode(self.cloner.preprocess(hiss), mode))
        for text, frames in (("Warming up.", 3), ("Ready.", 1)):
            started = time.monotonic()
            run_inline(
                self.speak(SpeechRequest(input=text, max_new_tokens=frames), voice, Script(text), Listener())
            )
        # Those who are listening need only outlast a newcomer's start.
        self.headroom = min(self.headroom, 2 * (time.monotonic() - started))

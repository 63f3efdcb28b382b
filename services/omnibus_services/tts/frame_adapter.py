"""Implements the base adapter of the autoregressive families, which speaks a text segment by segment."""

import time
from abc import abstractmethod
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from omnibus.errors import invalid_field, unsupported_field
from omnibus.protocol.frames import Audio, End, Usage
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus.voice_continuity import carry_over_tags
from omnibus_services.engine.loading.device import guard_device
from omnibus_services.engine.runner.speech_engine import SpeechEngine, Utterance
from omnibus_services.runtime.jobs import YIELD_SLOT, Call, Job, Listener, run_inline, run_inline_for_result
from omnibus_services.text.languages import language_code
from omnibus_services.text.stream import SEGMENT_BYTES
from omnibus_services.tts.adapter import TTSAdapter
from omnibus_services.tts.frame_format import FrameFormat
from omnibus_services.tts.sampling_params import apply_extra_params, segment_seeds
from omnibus_services.tts.script import Script
from omnibus_services.tts.voice_continuity import OpeningCache, OpeningSegments, check_opening
from omnibus_services.voices.voice import Voice


class FrameAdapter(TTSAdapter):
    default_params: BaseModel  # A request's `extra_params` override these.
    # Each regex matches one kind of tag that holds until the next tag of that kind.
    lasting_tags: tuple[str, ...] = ()
    frame_format: FrameFormat  # A family that has unconditioned voices sets this.
    segment_bytes = SEGMENT_BYTES  # A segment is the sentences that fit in this. With 0, it is one sentence.
    segment_pause = 0.0  # This many seconds of silence stand between two segments.
    served_name = ""  # This marks the frames that a caller carries between requests.

    def __init__(self, engine: SpeechEngine) -> None:
        self.engine = engine
        self.max_jobs = self.cache_slots = engine.num_slots
        self._opening_cache = OpeningCache()

    @abstractmethod
    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        """Build the prompt of one segment, and the inputs of its decode steps."""

    def prepare_text(self, text: str) -> str:
        """Rewrite a segment's punctuation and tags as the model expects them, unless `normalize` is false."""
        return text

    def features_of(self, frames: NDArray[np.float32]) -> Generator[Call, Any, Any]:
        """Turn the frames of an unconditioned voice into the reference for its later segments."""
        yield from ()
        return frames

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        if not self.cloner and (request.task_type == "Base" or request.ref_text):
            field = "ref_text" if request.ref_text else "task_type"
            raise unsupported_field(field, f"This model cannot clone a voice. {self.cloning_advice}")
        apply_extra_params(self.default_params, request)
        if request.seed is None and any(isinstance(earlier, str) for earlier in request.opening):
            raise invalid_field("seed", "Beside the texts of `opening`, send the seed that they had.")
        check_opening(self, request)

    def segment_size(self, request: SpeechRequest) -> int:
        return self.segment_bytes

    def frame_limit(self, text: str) -> int:
        """Return a default limit in frames: three times what the text needs in any script, plus 10 s."""
        return round(self.engine.frame_rate * (10 + len(text.encode()) / 5))

    def min_first_seconds(self, request: SpeechRequest) -> float:
        frames = max(request.initial_codec_chunk_frames or 0, self.engine.min_first_chunk)
        return frames / self.engine.frame_rate

    def language(self, request: SpeechRequest, voice: Voice) -> str:
        """For `und` (undetermined), most families leave numbers as digits, which their model reads itself."""
        return language_code(request.language) or "und"

    def sample_rate(self, voice: Voice) -> int:
        return self.engine.sample_rate

    def speak(self, request: SpeechRequest, voice: Voice, script: Script, listener: Listener) -> Job:
        return guard_device(self._speak(request, voice, script, listener), "Lower the model's max_batch.")

    def _speak(self, request: SpeechRequest, voice: Voice, script: Script, listener: Listener) -> Job:
        seeds, max_frames = segment_seeds(request), request.max_new_tokens
        opening = OpeningSegments(self, self._opening_cache, request, voice)
        yield from opening.restore(listener)
        tokens = frames = 0
        truncated = False
        while segment := (yield from script.next_segment(self.segment_size(request))):
            if frames == max_frames:
                truncated = True
                break
            if frames:
                if pause := round(self.segment_pause * self.engine.sample_rate):
                    yield Audio(samples=np.zeros(pause, np.float32), sample_rate=self.engine.sample_rate)
                yield YIELD_SLOT
            text = script.previous = carry_over_tags(self.lasting_tags, script.previous, segment, self.tags)
            voice = yield from opening.update_voice()
            utterance = self.prepare_utterance(request, voice, text, next(seeds))
            first_chunk = 1 if frames else request.initial_codec_chunk_frames or 1
            output = yield from self.engine.speak(
                replace(utterance, limit=max_frames - frames) if max_frames else utterance,
                listener,
                first_chunk,
            )
            tokens, frames = tokens + len(utterance.keys) + 1, frames + len(output.frames)
            truncated |= output.truncated  # The rest of the text is still spoken.
            opening.record(text, output)
        usage = Usage(input_tokens=tokens, output_tokens=frames)
        result = opening.result()
        if self.lasting_tags:  # A caller that sends a text in pieces must repeat these itself.
            result = (result or {"opening_complete": True}) | {"lasting_tags": list(self.lasting_tags)}
        yield End(finish_reason="length" if truncated else "stop", usage=usage, result=result)

    def prepare_utterance(
        self, request: SpeechRequest, voice: Voice, text: str, seed: int | None
    ) -> Utterance:
        """Call `utterance`, refuse a prompt that is too long, and key its cached prefix by the voice."""
        utterance = self.utterance(request, voice, self.prepare_text(text) if request.normalize else text)
        if (length := len(utterance.keys)) > self.engine.context * 3 // 4:
            sizes = {"input": SEGMENT_BYTES, "instructions": len((request.instructions or "").encode())}
            sizes["opening"] = sum(len(s.text.encode()) + len(s.frames) for s in request.spoken_opening)
            sizes["ref_text"] = len((voice.ref_text or "").encode())
            raise invalid_field(
                max(sizes, key=lambda field: sizes[field]),
                f"The prompt takes {length} of the model's {self.engine.context} positions, which leaves too "
                "few for speech. Shorten it, or raise the model's max_context.",
            )
        return replace(utterance, keys=[(voice.key, utterance.keys[0]), *utterance.keys[1:]], seed=seed)

    def warm_up(self, voice: Voice) -> None:
        self.spell("1。", "zh")  # A speller of Chinese loads its rules at its first use.
        if self.cloner:
            noise = np.random.default_rng(0).uniform(-0.1, 0.1, self.cloner.sample_rate).astype(np.float32)
            mode = self.cloner.mode(SpeechRequest(input=""), Voice(ref_text="Hello."))
            run_inline_for_result(self.cloner.encode(self.cloner.preprocess(noise), mode))
        for text, frames in (("Warming up.", 3), ("Ready.", 1)):
            started = time.monotonic()
            run_inline(
                self.speak(SpeechRequest(input=text, max_new_tokens=frames), voice, Script(text), Listener())
            )
        # A playing stream's buffer only has to last while a new request starts.
        self.headroom = min(self.headroom, 2 * (time.monotonic() - started))

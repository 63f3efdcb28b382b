"""Implements the base adapter of a frame model that makes one sound from its description."""

import math
from dataclasses import replace

from omnibus.protocol.frames import End, Usage
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.runtime.jobs import Job, Listener
from omnibus_services.runtime.service import NextInput, refuse_more
from omnibus_services.tts.frame_adapter import FrameAdapter
from omnibus_services.tts.sampling_params import segment_seeds
from omnibus_services.tts.script import Script
from omnibus_services.voices.voice import Voice


class SoundFrameAdapter(FrameAdapter):
    """Its `utterance` gets the whole `input` as it is written, and applies `max_new_tokens` itself."""

    cloning_advice = "It makes sounds, and has no voices."
    reads_text = False
    full_frames: float = math.inf  # A sound of this many frames is complete, even if the model would go on.

    def script(
        self, request: SpeechRequest, voice: Voice, text: str, next_input: NextInput | None = None
    ) -> Script:
        refuse_more(next_input)
        return Script("")

    def starts_with_pause(self, text: str) -> bool:
        """Silence at its start is part of a sound."""
        return True

    def _speak(self, request: SpeechRequest, voice: Voice, script: Script, listener: Listener) -> Job:
        utterance = replace(self.utterance(request, voice, request.input), seed=next(segment_seeds(request)))
        output = yield from self.engine.speak(utterance, listener, request.initial_codec_chunk_frames or 1)
        is_cut = output.truncated and len(output.frames) < self.full_frames
        usage = Usage(input_tokens=len(utterance.keys) + 1, output_tokens=len(output.frames))
        yield End(finish_reason="length" if is_cut else "stop", usage=usage)

"""Piper's job: encode a sentence, then stream it in windows that grow with the listener's buffer."""

import os
from functools import partial

import numpy as np

from omnibus.encoders import Samples
from omnibus.errors import SetupError
from omnibus.frames import Audio, End, Usage
from omnibus.requests import SpeechRequest
from omnibus_services.runtime.jobs import Call, Job, Listener
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.adapter import TTSAdapter, TTSCapabilities
from omnibus_services.tts.piper.files import Options, VoiceFiles, fetch
from omnibus_services.tts.piper.network import Sentence
from omnibus_services.tts.piper.phonemizer import Phonemizer
from omnibus_services.tts.piper.voice import Voice
from omnibus_services.tts.script import Script
from omnibus_services.tts.stage import SpeechStage

# The first window, in frames of about 12 ms. Smaller ones would be mostly context.
MIN_WINDOW = 28
# Beyond this, a window saves next to nothing, and only keeps other jobs waiting.
MAX_WINDOW = 224
MAX_WINDOW_COST_SECONDS = 0.5
# A window may take this share of the time that its listener can wait.
BUFFER_SHARE = 0.3
JOBS_A_THREAD = 8


class PiperAdapter(TTSAdapter):
    def __init__(self, voices: dict[str, Voice], threads: int) -> None:
        self._speakers: dict[str, tuple[Voice, int | None]] = {}
        for name, voice in voices.items():
            self._speakers[name] = (voice, None)
            self._speakers |= {f"{name}/{speaker}": (voice, id) for speaker, id in voice.speaker_ids.items()}
        languages = sorted({voice.language for voice in voices.values()})
        self.capabilities = TTSCapabilities(tuple(self._speakers), tuple(languages))
        self.threads = threads
        self.max_jobs = JOBS_A_THREAD * threads

    def sample_rate(self, request: SpeechRequest) -> int:
        return self._speakers[self.speaker(request)][0].sample_rate

    def speak(self, request: SpeechRequest, script: Script, listener: Listener) -> Job:
        voice, speaker_id = self._speakers[self.speaker(request)]
        noise = np.random.default_rng(None if request.seed is None else request.seed % 2**64)
        encode = partial(voice.network.encode, settings=voice.settings(speaker_id), noise=noise)
        tokens = frames = 0
        while text := (yield from script.next_sentence()):
            for ids in (yield Call(voice.phoneme_ids, text)):
                sentence = yield Call(encode, ids)
                tokens, frames = tokens + len(ids), frames + sentence.frames_left
                while sentence.frames_left:
                    samples = yield Call(partial(_next_window, voice, listener), sentence)
                    yield Audio(samples=samples, sample_rate=voice.sample_rate)
        yield End(usage=Usage(input_tokens=tokens, output_tokens=frames))


def _next_window(voice: Voice, listener: Listener, sentence: Sentence) -> Samples:
    """Sized when its turn comes, from the buffer as it is then."""
    seconds = min(listener.buffered_seconds * BUFFER_SHARE, MAX_WINDOW_COST_SECONDS)
    affordable = min(int(seconds / voice.seconds_to_make_a_frame), MAX_WINDOW)
    frames = max(affordable, round(MIN_WINDOW * max(listener.speed, 1)))
    if sentence.frames_left < frames + MIN_WINDOW:  # leave no sliver
        frames = sentence.frames_left
    return voice.network.decode(sentence, frames)


def load(spec: ModelSpec) -> SpeechStage:
    phonemizer = Phonemizer()
    voices = {name: _load_voice(files, phonemizer) for name, files in fetch(spec).items()}
    return SpeechStage(PiperAdapter(voices, Options.model_validate(spec.options).threads or _cores()))


def _load_voice(files: VoiceFiles, phonemizer: Phonemizer) -> Voice:
    try:
        return Voice(files, phonemizer)
    except Exception as error:  # json, protobuf, onnxruntime and the phonemizers each have their own
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise SetupError(f"{files.graph} and its .json do not load as a Piper voice ({cause}).") from None


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

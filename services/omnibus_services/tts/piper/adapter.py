"""Implements Piper's adapter.

It encodes a sentence, then decodes chunks that grow with the listener's buffer.
"""

from functools import partial

import numpy as np

from omnibus.errors import unsupported_field
from omnibus.protocol.frames import Audio, End, Usage
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.loading.onnx_session import RunOptions
from omnibus_services.media.leveller import Leveller
from omnibus_services.runtime.jobs import Call, Job, Listener
from omnibus_services.spec import ModelSpec, explain_load_errors
from omnibus_services.text.languages import language_code
from omnibus_services.text.phonemizer import Phonemizer
from omnibus_services.text.spellers import spell_for_espeak
from omnibus_services.text.words import timed_words
from omnibus_services.tts.adapter import TTSAdapter, usable_cores
from omnibus_services.tts.piper.files import Options, fetch
from omnibus_services.tts.piper.voice import PiperVoice
from omnibus_services.tts.piper.windows import MIN_CHUNK_FRAMES, WindowedSentence
from omnibus_services.tts.script import Script
from omnibus_services.voices.voice import TTSCapabilities, Voice

MAX_CHUNK_COST_SECONDS = 0.5
# Decoding a chunk may take this share of the time that its listener can wait.
BUFFER_SHARE = 0.3
JOBS_PER_THREAD = 8


class PiperAdapter(TTSAdapter):
    spell = staticmethod(spell_for_espeak)
    max_call_seconds = 60
    levelled = True

    def __init__(self, voices: dict[str, PiperVoice], threads: int) -> None:
        self._speakers: dict[str | None, tuple[PiperVoice, int]] = {}
        for name, voice in voices.items():
            self._speakers[name] = (voice, voice.default_speaker_id)
            self._speakers |= {f"{name}/{speaker}": (voice, id) for speaker, id in voice.speaker_ids.items()}
        default = next(iter(voices.values()))
        self.capabilities = TTSCapabilities(
            supported_speakers=tuple(map(str, self._speakers)),
            supported_languages=tuple(sorted({voice.language for voice in voices.values()})),
            codec_frame_rate=default.sample_rate / default.network.samples_per_frame,
            times_words=True,
            speaker_languages={str(name): voice.language for name, (voice, _) in self._speakers.items()},
        )
        self.threads = threads
        self.max_jobs = JOBS_PER_THREAD * threads

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        if language_code(request.language) not in (None, own := self.language(request, voice)):
            raise unsupported_field(
                "language", f"The voice {voice.name} speaks {own}. Choose a voice of the language."
            )

    def check_ipa(self, voice: Voice, ipa: str) -> None:
        self._speakers[voice.name][0].pronouncer.check_ipa(ipa)

    def language(self, request: SpeechRequest, voice: Voice) -> str:
        return self._speakers[voice.name][0].language

    def sample_rate(self, voice: Voice) -> int:
        return self._speakers[voice.name][0].sample_rate

    def speak(self, request: SpeechRequest, voice: Voice, script: Script, listener: Listener) -> Job:
        piper, speaker_id = self._speakers[voice.name]
        noise = np.random.default_rng(None if request.seed is None else request.seed % 2**64)
        inputs, options = piper.graph_inputs(speaker_id), RunOptions()
        encode = partial(piper.network.encode, voice_inputs=inputs, noise=noise, options=options)
        leveller = Leveller((yield from piper.gain(speaker_id)), piper.sample_rate)
        affordable = partial(_affordable_frames, piper, listener)
        least = round(MIN_CHUNK_FRAMES * max(listener.speed, 1))
        tokens = frames = 0
        while (yield from script.next_sentence()):
            words, timer = script.words, None
            pieces = yield Call(piper.phonemize, words)
            if request.word_timestamps and not pieces:
                yield timed_words(words, [None] * len(words))
            for piece in pieces:
                sentence = yield Call(encode, piece.ids, abort=options.abort)
                tokens, frames = tokens + len(piece.ids), frames + sentence.frames
                windows, is_timed = WindowedSentence(piper.network, sentence), not request.word_timestamps
                while windows.frames_left:
                    samples = leveller.process((yield from windows.next_chunk(affordable, least)))
                    yield (audio := Audio(samples=samples, sample_rate=piper.sample_rate))
                    if not is_timed:  # After the first chunk, this delays no audio and is still in time.
                        phonemes, is_timed = [each.phonemes for each in pieces], True
                        timer = timer or (yield Call(partial(piper.pronouncer.word_timer, words), phonemes))
                        edges, seconds = (
                            piper.phoneme_edges(piece, sentence),
                            sentence.frames * piper.frame_seconds,
                        )
                        yield from timer.time_piece(edges, seconds, audio.seconds)
        yield End(usage=Usage(input_tokens=tokens, output_tokens=frames))


def _affordable_frames(voice: PiperVoice, listener: Listener) -> int:
    seconds = min(listener.buffered_seconds * BUFFER_SHARE, MAX_CHUNK_COST_SECONDS)
    return int(seconds / voice.compute_seconds_per_frame)


def load(spec: ModelSpec) -> PiperAdapter:
    phonemizer, voices = Phonemizer(), {}
    threads = Options.model_validate(spec.options).threads or usable_cores()
    for name, files in fetch(spec).items():
        with explain_load_errors(files.graph, "a Piper voice"):
            voices[name] = PiperVoice(files, phonemizer, threads)
    return PiperAdapter(voices, threads)

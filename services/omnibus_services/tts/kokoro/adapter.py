"""Kokoro's adapter synthesises a short first piece, then longer ones as the listener's buffer fills.

The decoder normalises over time, so chunks of one forward pass would not join up.
"""

import json
from functools import partial

import numpy as np
import onnxruntime

from omnibus.encoders import Samples
from omnibus.errors import invalid_field
from omnibus.protocol.frames import Audio, End, Usage
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus.text import find_break
from omnibus_services.engine.loading.onnx_session import open_session
from omnibus_services.runtime.jobs import Call, Job, Listener
from omnibus_services.spec import ModelSpec
from omnibus_services.text.languages import language_code
from omnibus_services.text.phonemizer import Phonemizer
from omnibus_services.text.spellers import spell_for_espeak
from omnibus_services.tts.adapter import TTSAdapter, usable_cores
from omnibus_services.tts.kokoro import styles
from omnibus_services.tts.kokoro.files import ESPEAK_VOICES, Files, Options, fetch
from omnibus_services.tts.kokoro.phonemes import ipa_to_kokoro
from omnibus_services.tts.profiles import load_profiles
from omnibus_services.tts.script import Script
from omnibus_services.voices.voice import TTSCapabilities, Voice

SAMPLE_RATE = 24_000
SAMPLES_PER_FRAME = 600
# Where the text is split changes the audio, so the splits depend on the text alone, never on load. Playback
# has no gaps on a machine whose real-time factor is at most this.
REAL_TIME_FACTOR = 0.85
MAX_PIECE = 300  # This and the next two are in phonemes.
MIN_TAIL = 14
LEADING_SILENCE = 6  # The stage trims up to 0.4 s from the first piece, which then fills less of the buffer.


class KokoroAdapter(TTSAdapter):
    spell = staticmethod(spell_for_espeak)
    max_jobs = 4
    max_call_seconds = 120

    def __init__(self, files: Files, options: Options) -> None:
        built_in = {name: styles.read_table(path) for name, path in files.voices.items()}
        precomputed = {}
        if options.custom_voice_dir:
            precomputed = load_profiles(options.custom_voice_dir, "kokoro", styles.table_from_profile)
        self._first_piece = options.first_piece
        self._tables = precomputed | built_in
        self.capabilities = TTSCapabilities(
            supported_speakers=tuple(built_in),
            precomputed_speakers=tuple(precomputed),
            supported_languages=tuple(sorted({espeak[:2] for espeak in ESPEAK_VOICES.values()})),
            codec_frame_rate=SAMPLE_RATE / SAMPLES_PER_FRAME,
            embedding_length=styles.STYLE_LENGTH,
        )
        self._vocabulary: dict[str, int] = json.loads(files.tokenizer.read_bytes())["model"]["vocab"]
        self._phonemizer = Phonemizer()
        # A job gets all the cores, because on one core the model is slower than real time.
        self._session = open_session(files.graph, threads=options.threads or usable_cores())
        self._synthesize(next(iter(built_in.values())), None, self._phonemize("en-us", "Hello.")[0])

    def own_voice(self, name: str) -> str | None:
        """A blend of built-in voices also counts as built in."""
        lookup = super().own_voice
        parts = styles.blend_parts(name)
        return lookup(name) or (name if parts and all(lookup(part) for part, _ in parts) else None)

    def language(self, request: SpeechRequest, voice: Voice) -> str:
        return self._espeak_voice(request, voice)[:2]

    def sample_rate(self, voice: Voice) -> int:
        return SAMPLE_RATE

    def speak(self, request: SpeechRequest, voice: Voice, script: Script, listener: Listener) -> Job:
        run_options = onnxruntime.RunOptions()
        synthesize = partial(self._synthesize, self._style_table(voice), run_options)
        phonemize = partial(self._phonemize, self._espeak_voice(request, voice))
        tokens = frames = 0
        buffered = 0.0  # This estimates the listener's buffer, in phonemes.
        while text := (yield from script.next_sentence()):
            for phonemes in (yield Call(phonemize, text)):
                while phonemes:
                    piece = _next_piece(phonemes, self._piece_limit(buffered))
                    buffered = max(buffered - REAL_TIME_FACTOR * len(piece), 0) + len(piece)
                    buffered -= 0 if tokens else LEADING_SILENCE
                    phonemes = phonemes[len(piece) :].lstrip()
                    samples = yield Call(
                        synthesize, piece.strip(), abort=partial(setattr, run_options, "terminate", True)
                    )
                    tokens, frames = tokens + len(piece), frames + len(samples) // SAMPLES_PER_FRAME
                    yield Audio(samples=samples, sample_rate=SAMPLE_RATE)
        yield End(usage=Usage(input_tokens=tokens, output_tokens=frames))

    def _piece_limit(self, buffered: float) -> int:
        return min(max(int(buffered / REAL_TIME_FACTOR), self._first_piece), MAX_PIECE)

    def _blend_weights(self, name: str) -> list[tuple[str, float]]:
        if name in self._tables:
            return [(name, 1.0)]
        return [(self.own_voice(part) or part, weight) for part, weight in styles.blend_parts(name)]

    def _style_table(self, voice: Voice) -> styles.StyleTable:
        if voice.embedding is not None:
            return styles.table_from_embedding(voice.embedding)
        tables = [
            self._tables[name] * np.float32(weight) for name, weight in self._blend_weights(voice.name or "")
        ]
        return sum(tables[1:], tables[0])

    def _espeak_voice(self, request: SpeechRequest, voice: Voice) -> str:
        """Choose the language of the voice, or of a blend's first voice, unless the request names another."""
        name = self._blend_weights(voice.name)[0][0] if voice.name else ""
        own = ESPEAK_VOICES.get(name[0], "en-us") if name[1:3] in ("f_", "m_") else "en-us"
        wanted = language_code(request.language) or own[:2]
        return next(espeak for espeak in (own, *ESPEAK_VOICES.values()) if espeak[:2] == wanted)

    def _phonemize(self, espeak_voice: str, text: str) -> list[str]:
        sentences = self._phonemizer.phonemize({"espeak": {"voice": espeak_voice}}, text)
        converted = [ipa_to_kokoro("".join(sentence), espeak_voice) for sentence in sentences]
        return ["".join(filter(self._vocabulary.__contains__, sentence)).strip() for sentence in converted]

    def _synthesize(
        self, table: styles.StyleTable, run_options: onnxruntime.RunOptions | None, phonemes: str
    ) -> Samples:
        inputs = {
            "input_ids": np.array([[0, *(self._vocabulary[phoneme] for phoneme in phonemes), 0]], np.int64),
            "style": np.ascontiguousarray(table[len(phonemes) - 1][None]),
            "speed": np.ones(1, np.float32),
        }
        samples: Samples = self._session.run(None, inputs, run_options)[0].ravel()
        if not np.isfinite(samples).all():
            raise invalid_field(
                "voice", "The model makes no sound of this embedding. Use a row of a Kokoro voice."
            )
        return samples


def _next_piece(phonemes: str, limit: int) -> str:
    if len(phonemes) <= limit:
        return phonemes
    return phonemes[: find_break(phonemes[: min(limit, len(phonemes) - MIN_TAIL)])]


def load(spec: ModelSpec) -> KokoroAdapter:
    return KokoroAdapter(fetch(spec), Options.model_validate(spec.options))

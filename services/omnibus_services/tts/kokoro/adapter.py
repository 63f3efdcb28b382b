"""Kokoro's job: a short first piece, then longer ones as the listener's buffer fills.

Its decoder normalises over time, so windows of one sentence would not join up.
"""

import json
from functools import partial

import numpy as np
import onnxruntime

from omnibus.encoders import Samples
from omnibus.errors import invalid_field
from omnibus.protocol.frames import Audio, End, Usage
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus.text import best_break
from omnibus_services.engine.loading.onnx_session import open_session
from omnibus_services.runtime.jobs import Call, Job, Listener
from omnibus_services.spec import ModelSpec, loading
from omnibus_services.text.languages import language_code
from omnibus_services.text.phonemizer import Phonemizer
from omnibus_services.tts.adapter import TTSAdapter, usable_cores
from omnibus_services.tts.kokoro import styles
from omnibus_services.tts.kokoro.files import ESPEAK_VOICES, Files, Options, fetch
from omnibus_services.tts.kokoro.phonemes import respelled
from omnibus_services.tts.profiles import load_profiles
from omnibus_services.tts.script import Script
from omnibus_services.voices.voice import TTSCapabilities, Voice

SAMPLE_RATE = 24_000
SAMPLES_PER_FRAME = 600
# Where the text is cut changes the sound, so the cuts follow from the text alone, never from load.
# They leave no gap on a machine that takes up to this share of a piece's length to make it.
REAL_TIME_FACTOR = 0.85
LONGEST_PIECE = 300  # phonemes
SHORTEST_TAIL = 14


class KokoroAdapter(TTSAdapter):
    max_jobs = 4

    def __init__(self, files: Files, options: Options) -> None:
        built_in = {name: styles.read_table(path) for name, path in files.voices.items()}
        precomputed = {}
        if options.custom_voice_dir:
            precomputed = load_profiles(options.custom_voice_dir, "kokoro", styles.table_of_profile)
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
        self._synthesize(next(iter(built_in.values())), None, self._phonemes("en-us", "Hello.")[0])

    def own_voice(self, name: str) -> str | None:
        """A blend of the model's own voices is its own too."""
        spelled = super().own_voice
        parts = styles.blend_parts(name)
        return spelled(name) or (name if parts and all(spelled(part) for part, _ in parts) else None)

    def language(self, request: SpeechRequest, voice: Voice) -> str:
        return self._espeak_voice(request, voice)[:2]

    def sample_rate(self, voice: Voice) -> int:
        return SAMPLE_RATE

    def speak(self, request: SpeechRequest, voice: Voice, script: Script, listener: Listener) -> Job:
        run = onnxruntime.RunOptions()
        synthesize = partial(self._synthesize, self._table(voice), run)
        phonemize = partial(self._phonemes, self._espeak_voice(request, voice))
        spoken = frames = 0
        lead = 0.0  # the listener's buffer, in phonemes
        while text := (yield from script.next_sentence()):
            for phonemes in (yield Call(phonemize, text)):
                while phonemes:
                    piece = _next_piece(phonemes, self._piece_limit(lead))
                    lead = max(lead - REAL_TIME_FACTOR * len(piece), 0) + len(piece)
                    phonemes = phonemes[len(piece) :].lstrip()
                    samples = yield Call(
                        synthesize, piece.strip(), abort=partial(setattr, run, "terminate", True)
                    )
                    spoken, frames = spoken + len(piece), frames + len(samples) // SAMPLES_PER_FRAME
                    yield Audio(samples=samples, sample_rate=SAMPLE_RATE)
        yield End(usage=Usage(input_tokens=spoken, output_tokens=frames))

    def _piece_limit(self, lead: float) -> int:
        return min(max(int(lead / REAL_TIME_FACTOR), self._first_piece), LONGEST_PIECE)

    def _shares(self, name: str) -> list[tuple[str, float]]:
        if name in self._tables:
            return [(name, 1.0)]
        return [(self.own_voice(part) or part, share) for part, share in styles.blend_parts(name)]

    def _table(self, voice: Voice) -> styles.Table:
        if voice.embedding is not None:
            return styles.table_of(voice.embedding)
        tables = [self._tables[name] * np.float32(share) for name, share in self._shares(voice.name or "")]
        return sum(tables[1:], tables[0])

    def _espeak_voice(self, request: SpeechRequest, voice: Voice) -> str:
        """The voice's own language, or a blend's first, unless the request names another."""
        name = self._shares(voice.name)[0][0] if voice.name else ""
        own = ESPEAK_VOICES.get(name[0], "en-us") if name[1:3] in ("f_", "m_") else "en-us"
        wanted = language_code(request.language) or own[:2]
        return next(espeak for espeak in (own, *ESPEAK_VOICES.values()) if espeak[:2] == wanted)

    def _phonemes(self, espeak_voice: str, text: str) -> list[str]:
        sentences = self._phonemizer.phonemize({"espeak": {"voice": espeak_voice}}, text)
        spelled = [respelled("".join(sentence), espeak_voice) for sentence in sentences]
        return ["".join(filter(self._vocabulary.__contains__, sentence)).strip() for sentence in spelled]

    def _synthesize(self, table: styles.Table, run: onnxruntime.RunOptions | None, phonemes: str) -> Samples:
        inputs = {
            "input_ids": np.array([[0, *(self._vocabulary[phoneme] for phoneme in phonemes), 0]], np.int64),
            "style": np.ascontiguousarray(table[len(phonemes) - 1][None]),
            "speed": np.ones(1, np.float32),
        }
        samples: Samples = self._session.run(None, inputs, run)[0].ravel()
        if not np.isfinite(samples).all():
            raise invalid_field(
                "voice", "The model makes no sound of this embedding. Use a row of a Kokoro voice."
            )
        return samples


def _next_piece(phonemes: str, limit: int) -> str:
    if len(phonemes) <= limit:
        return phonemes
    return phonemes[: best_break(phonemes[: min(limit, len(phonemes) - SHORTEST_TAIL)])]


def load(spec: ModelSpec) -> KokoroAdapter:
    files = fetch(spec)
    with loading(files.graph, "Kokoro"):
        return KokoroAdapter(files, Options.model_validate(spec.options))

"""Kokoro's adapter encodes a sentence, then decodes windows that grow as the listener's buffer fills."""

import json
from functools import partial

import numpy as np

from omnibus.protocol.frames import Audio, End, Usage
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus.protocol.requests.voices import blend_parts
from omnibus.text import find_break
from omnibus_services.engine.loading.onnx_session import RunOptions
from omnibus_services.runtime.jobs import Call, Job, Listener
from omnibus_services.spec import ModelSpec
from omnibus_services.text.languages import language_code
from omnibus_services.text.phoneme_times import SILENT
from omnibus_services.text.phonemizer import Phonemizer
from omnibus_services.text.pronouncer import Pronouncer
from omnibus_services.text.spellers import spell_for_espeak
from omnibus_services.text.words import split_words, timed_words
from omnibus_services.tts.adapter import TTSAdapter, usable_cores
from omnibus_services.tts.kokoro import styles
from omnibus_services.tts.kokoro.files import ESPEAK_VOICES, Files, Options, fetch
from omnibus_services.tts.kokoro.network import (
    FRAME_RATE,
    SAMPLE_RATE,
    SAMPLES_PER_FRAME,
    EncodedSentence,
    KokoroNetwork,
)
from omnibus_services.tts.kokoro.pauses import pause_after, shorten_unmarked_pauses
from omnibus_services.tts.kokoro.phonemes import ipa_to_kokoro
from omnibus_services.tts.kokoro.windows import WindowedSentence, WindowPlanner
from omnibus_services.tts.profiles import load_profiles
from omnibus_services.tts.script import Script
from omnibus_services.voices.voice import TTSCapabilities, Voice

MAX_PIECE = 300  # This and the next are in phonemes. The encoder takes a longer sentence in pieces.
MIN_TAIL = 14


class KokoroAdapter(TTSAdapter):
    spell = staticmethod(spell_for_espeak)
    max_jobs = 4
    max_call_seconds = 120
    levelled = True

    def __init__(self, files: Files, options: Options) -> None:
        built_in = {name: styles.read_table(path) for name, path in files.voices.items()}
        precomputed = {}
        if options.custom_voice_dir:
            precomputed = load_profiles(options.custom_voice_dir, "kokoro", styles.table_from_profile)
        self._first_piece = options.first_piece if options.first_piece < MAX_PIECE else None
        self._tables = precomputed | built_in
        self.capabilities = TTSCapabilities(
            supported_speakers=tuple(built_in),
            precomputed_speakers=tuple(precomputed),
            supported_languages=tuple(sorted({espeak[:2] for espeak in ESPEAK_VOICES.values()})),
            codec_frame_rate=FRAME_RATE,
            embedding_length=styles.STYLE_LENGTH,
            times_words=True,
            speaker_languages={name: self._espeak_voice(Voice(name))[:2] for name in self._tables},
        )
        self._vocabulary: dict[str, int] = json.loads(files.tokenizer.read_bytes())["model"]["vocab"]
        phonemizer = Phonemizer()
        self._pronouncers = {
            name: Pronouncer(
                phonemizer,
                {"espeak": {"voice": name}},
                self._vocabulary,
                partial(ipa_to_kokoro, espeak_voice=name),
            )
            for name in ESPEAK_VOICES.values()
        }
        # A job gets all the cores, because on one core the model is slower than real time.
        self._network = KokoroNetwork(files.graph, options.threads or usable_cores())
        (hello,) = self._pronouncers["en-us"].phonemize(split_words("Hi."))
        self._network.decode(self._encode(next(iter(built_in.values())), None, "".join(hello)))

    def own_voice(self, name: str) -> str | None:
        """A blend of built-in voices also counts as built in."""
        lookup = super().own_voice
        parts = blend_parts(name)
        return lookup(name) or (name if parts and all(lookup(part) for part, _ in parts) else None)

    def check_ipa(self, voice: Voice, ipa: str) -> None:
        self._pronouncers[self._espeak_voice(voice)].check_ipa(ipa)

    def language(self, request: SpeechRequest, voice: Voice) -> str:
        return self._espeak_voice(voice, request.language)[:2]

    def sample_rate(self, voice: Voice) -> int:
        return SAMPLE_RATE

    def speak(self, request: SpeechRequest, voice: Voice, script: Script, listener: Listener) -> Job:
        options = RunOptions()
        call = partial(Call, abort=options.abort)
        encode = partial(self._encode, self._style_table(voice), options)
        decode = partial(self._network.decode, options=options)
        pronouncer = self._pronouncers[self._espeak_voice(voice, request.language)]
        planner, tokens, frames = WindowPlanner(self._first_piece), 0, 0
        while text := (yield from script.next_sentence()):
            pieces, timer = _cut_pieces((yield Call(pronouncer.phonemize, script.words))), None
            if request.word_timestamps and not pieces:
                yield timed_words(script.words, [None] * len(script.words))
            for number, piece in enumerate(pieces, 1):
                # The text has closing marks that the phonemizer drops, such as an ellipsis.
                pause = pause_after(text if number == len(pieces) else piece)
                sentence = WindowedSentence((yield call(encode, piece)), pause)
                tokens += len(piece)
                for window, length in enumerate(planner.lengths(sentence)):
                    samples = yield call(partial(sentence.decode, decode), length)
                    frames += len(samples) // SAMPLES_PER_FRAME
                    yield Audio(samples=samples, sample_rate=SAMPLE_RATE)
                    if request.word_timestamps and not window:  # The times must not delay the first audio.
                        timer = timer or (yield Call(partial(pronouncer.word_timer, script.words), pieces))
                        edges = sentence.phoneme_edges(piece).tolist()
                        yield from timer.time_piece(edges, sentence.seconds, len(samples) / SAMPLE_RATE)
        yield End(usage=Usage(input_tokens=tokens, output_tokens=frames))

    def _blend_weights(self, name: str) -> list[tuple[str, float]]:
        if name in self._tables:
            return [(name, 1.0)]
        return [(self.own_voice(part) or part, weight) for part, weight in blend_parts(name)]

    def _style_table(self, voice: Voice) -> styles.StyleTable:
        if voice.embedding is not None:
            return styles.table_from_embedding(voice.embedding)
        tables = [
            self._tables[name] * np.float32(weight) for name, weight in self._blend_weights(voice.name or "")
        ]
        return sum(tables[1:], tables[0])

    def _espeak_voice(self, voice: Voice, language: str | None = None) -> str:
        """Choose the language of the voice, or of a blend's first voice, unless the request names another."""
        name = self._blend_weights(voice.name)[0][0] if voice.name else ""
        own = ESPEAK_VOICES.get(name[0], "en-us") if name[1:3] in ("f_", "m_") else "en-us"
        wanted = language_code(language) or own[:2]
        return next(espeak for espeak in (own, *ESPEAK_VOICES.values()) if espeak[:2] == wanted)

    def _encode(self, table: styles.StyleTable, options: RunOptions | None, phonemes: str) -> EncodedSentence:
        ids = [self._vocabulary[phoneme] for phoneme in phonemes]
        return shorten_unmarked_pauses(self._network.encode(ids, table[len(phonemes) - 1], options), phonemes)


def _cut_pieces(sentences: list[list[str]]) -> list[str]:
    """Cut what is too long for the encoder after a clause, or else a word, and drop what has no sound."""
    pieces = []
    for sentence in sentences:
        rest = "".join(sentence).strip()
        while len(rest) > MAX_PIECE:
            cut = find_break(rest[: min(MAX_PIECE, len(rest) - MIN_TAIL)])
            pieces.append(rest[:cut].strip())
            rest = rest[cut:].strip()
        pieces.append(rest)
    return [piece for piece in pieces if not SILENT.issuperset(piece)]


def load(spec: ModelSpec) -> KokoroAdapter:
    return KokoroAdapter(fetch(spec), Options.model_validate(spec.options))

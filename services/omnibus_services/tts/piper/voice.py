"""Loads one Piper voice: its settings, its speakers, their loudness and its network."""

import inspect
import json
import re
import time
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from piper import PiperConfig
from piper import PiperVoice as LibraryVoice

from omnibus.encoders import Samples
from omnibus.text import find_break
from omnibus_services.disk_cache import cached_folder
from omnibus_services.media.loudness import gain_to_target, integrated_loudness
from omnibus_services.runtime.jobs import Call, run_inline_for_result
from omnibus_services.text.languages import language_code
from omnibus_services.text.phonemizer import Phonemizer
from omnibus_services.text.pronouncer import Pronouncer
from omnibus_services.text.readings import any_of
from omnibus_services.text.words import Word, split_words
from omnibus_services.tts.piper.files import VoiceFiles
from omnibus_services.tts.piper.network import RECIPE, EncodedSentence, PiperNetwork
from omnibus_services.tts.piper.sessions import Tensors
from omnibus_services.tts.piper.windows import WindowedSentence

# The encoder cannot be interrupted, and its cost grows faster than the sentence.
MAX_PHONEMES = 260
# A speaker that needs more is all but silent, and only its noise would grow.
MAX_GAIN = 10.0

# Numbers would suit every language, but voices say them up to 4 LU more quietly than prose.
_SAMPLE_TEXT = (
    "This sentence warms the voice up, and checks it. "
    "Please bring the yellow folder to my office, and we will go through it together."
)
_MIN_SAMPLE_LETTERS = 40
_CHECKED_FRAMES = 80
_GAIN_RECIPE = [*RECIPE, *(Path(inspect.getfile(each)) for each in (gain_to_target, Phonemizer, Pronouncer))]


class Piece(NamedTuple):
    """The encoder takes this much of a sentence in one pass."""

    phonemes: list[str]
    ids: list[int]


class PiperVoice:
    def __init__(self, files: VoiceFiles, phonemizer: Phonemizer, threads: int = 1) -> None:
        settings = json.loads(files.config.read_bytes())
        self._config = PiperConfig.from_dict(settings)
        phonemizer_settings = {key: settings[key] for key in ("espeak", "phoneme_type") if key in settings}
        respell = None
        if clusters := self._config.vowel_clusters:
            respell = re.compile(f"{any_of(map(''.join, clusters))}|.").findall
        self.pronouncer = Pronouncer(phonemizer, phonemizer_settings, self._config.phoneme_id_map, respell)
        self._to_ids = LibraryVoice(session=None, config=self._config).phonemes_to_ids
        self.language = (
            language_code(settings.get("language", {}).get("code", self._config.espeak_voice)) or ""
        )
        self.sample_rate = self._config.sample_rate
        self.speaker_ids = self._config.speaker_id_map if self._config.num_speakers > 1 else {}
        self.default_speaker_id: int = self._config.default_speaker_id
        self.network = PiperNetwork(files.graph, threads)
        self.frame_seconds = self.network.samples_per_frame / self.sample_rate
        self._sample = self.phonemize(split_words(_SAMPLE_TEXT))
        self.compute_seconds_per_frame = self._warm_up()
        self._gains: dict[int, float] = {}
        letters = sum(phoneme.isalpha() for piece in self._sample for phoneme in piece.phonemes)
        if letters < _MIN_SAMPLE_LETTERS:  # The voice cannot read the sample, so it keeps its own level.
            self._gains = dict.fromkeys((self.default_speaker_id, *self.speaker_ids.values()), 1.0)
        with cached_folder(
            "piper-gains", [files.config, files.graph], _GAIN_RECIPE, self._save_gain
        ) as folder:
            self._gains[self.default_speaker_id] = float((folder / "gain").read_text())

    def phonemize(self, words: Sequence[Word]) -> list[Piece]:
        pieces = []
        for phonemes in self.pronouncer.phonemize(words):
            while phonemes:
                end = find_break(phonemes[:MAX_PHONEMES]) if len(phonemes) > MAX_PHONEMES else len(phonemes)
                pieces.append(Piece(phonemes[:end], self._to_ids(phonemes[:end])))
                phonemes = phonemes[end:]
        return pieces

    def phoneme_edges(self, piece: Piece, sentence: EncodedSentence) -> list[float]:
        """Return the second at which each phoneme starts, and that at which the last one ends."""
        id_map, places, after = self._config.phoneme_id_map, [], 1  # The first id marks the start.
        for phoneme in piece.phonemes:
            places.append(piece.ids.index(id_map[phoneme][0], after))
            after = places[-1] + len(id_map[phoneme])
        starts = np.cumsum(sentence.durations) - sentence.durations
        return [float(starts[place]) * self.frame_seconds for place in (*places, -1)]

    def gain(self, speaker_id: int) -> Generator[Call, Any, float]:
        """Return the factor that brings a speaker to the target loudness. Use it with `yield from` in a job.

        A speaker is measured when it is first used, since hundreds of them would take minutes at start-up.
        """
        if speaker_id not in self._gains:
            inputs, noise, chunks = self.graph_inputs(speaker_id), np.random.default_rng(0), []
            for piece in self._sample:
                sentence = yield Call(
                    partial(self.network.encode, voice_inputs=inputs, noise=noise), piece.ids
                )
                windows = WindowedSentence(self.network, sentence)
                while windows.frames_left:
                    chunks.append((yield from windows.next_chunk()))
            lufs = yield Call(partial(integrated_loudness, rate=self.sample_rate), np.concatenate(chunks))
            self._gains[speaker_id] = min(gain_to_target(lufs), MAX_GAIN)
        return self._gains[speaker_id]

    def graph_inputs(self, speaker_id: int | None = None) -> Tensors:
        config = self._config
        return {
            "scales": np.array([config.noise_scale, config.length_scale, config.noise_w_scale], np.float32),
            "sid": np.array([config.default_speaker_id if speaker_id is None else speaker_id], np.int64),
        }

    def _save_gain(self, folder: Path) -> None:
        (folder / "gain").write_text(repr(run_inline_for_result(self.gain(self.default_speaker_id))))

    def _warm_up(self) -> float:
        """Check that this export can be decoded in chunks, and measure what a frame costs on this machine."""
        network = self.network
        sentence = network.encode(self._sample[0].ids, self.graph_inputs(), np.random.default_rng(0))
        if sentence.durations.sum() != sentence.frames:
            raise ValueError("its phonemes' durations do not add up to its audio")

        def run(*edges: int) -> Samples:
            for block, (start, stop) in product(range(len(network.blocks)), pairwise(edges)):
                network.run(sentence, block, start, stop)
            return network.samples(sentence, 0, sentence.frames).copy()

        sentence = replace(sentence, frames=min(sentence.frames, _CHECKED_FRAMES))
        halves = run(0, sentence.frames // 2, sentence.frames)
        started = time.thread_time()
        whole = run(0, sentence.frames)
        cost = (time.thread_time() - started) / sentence.frames
        if not np.allclose(halves, whole, atol=1e-3):
            raise ValueError("its windows differ from one pass")
        return cost

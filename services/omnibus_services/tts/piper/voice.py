"""Loads one Piper voice: its settings, its speakers and its network."""

import json
import time
from functools import partial

import numpy as np
from piper import PiperConfig
from piper import PiperVoice as LibraryVoice

from omnibus.text import find_break
from omnibus_services.text.languages import language_code
from omnibus_services.text.phonemizer import Phonemizer
from omnibus_services.tts.piper.files import VoiceFiles
from omnibus_services.tts.piper.network import PiperNetwork
from omnibus_services.tts.piper.sessions import Tensors

# The encoder cannot be interrupted, and its cost grows faster than the sentence.
MAX_PHONEMES = 260

_WARM_UP_TEXT = "This sentence warms the voice up, and checks it."


class PiperVoice:
    def __init__(self, files: VoiceFiles, phonemizer: Phonemizer) -> None:
        settings = json.loads(files.config.read_bytes())
        self._config = PiperConfig.from_dict(settings)
        phonemizer_settings = {
            key: settings[key] for key in ("espeak", "phoneme_type", "vowel_clusters") if key in settings
        }
        self._phonemize = partial(phonemizer.phonemize, phonemizer_settings)
        self._to_ids = LibraryVoice(session=None, config=self._config).phonemes_to_ids
        self.language = (
            language_code(settings.get("language", {}).get("code", self._config.espeak_voice)) or ""
        )
        self.sample_rate = self._config.sample_rate
        self.speaker_ids = self._config.speaker_id_map if self._config.num_speakers > 1 else {}
        self.network = PiperNetwork(files.graph)
        self.compute_seconds_per_frame = self._warm_up()

    def phoneme_ids(self, text: str) -> list[list[int]]:
        """Return the phoneme ids of each piece of the text that the encoder takes in one pass."""
        pieces = []
        for phonemes in self._phonemize(text):
            while phonemes:
                end = find_break(phonemes[:MAX_PHONEMES]) if len(phonemes) > MAX_PHONEMES else len(phonemes)
                pieces.append(self._to_ids(phonemes[:end]))
                phonemes = phonemes[end:]
        return pieces

    def graph_inputs(self, speaker_id: int | None = None) -> Tensors:
        config = self._config
        return {
            "scales": np.array([config.noise_scale, config.length_scale, config.noise_w_scale], np.float32),
            "sid": np.array([config.default_speaker_id if speaker_id is None else speaker_id], np.int64),
        }

    def _warm_up(self) -> float:
        """Check that this export can be decoded in chunks, and measure what a frame costs on this machine."""
        ids = self.phoneme_ids(_WARM_UP_TEXT)[0]
        whole, chunked = (
            self.network.encode(ids, self.graph_inputs(), np.random.default_rng(0)) for _ in range(2)
        )
        frames = whole.frames_left
        halves = [self.network.decode(chunked, frames // 2), self.network.decode(chunked, frames)]
        started = time.thread_time()
        samples = self.network.decode(whole, frames)
        cost = (time.thread_time() - started) / frames
        if not np.allclose(np.concatenate(halves), samples, atol=1e-3):
            raise ValueError("its windows differ from one pass")
        return cost

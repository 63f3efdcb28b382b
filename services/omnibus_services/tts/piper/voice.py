"""One Piper voice: its settings, its speakers and its network."""

import json
import time
from functools import partial

import numpy as np
from piper import PiperConfig

from omnibus_services.tts.piper.files import VoiceFiles
from omnibus_services.tts.piper.network import Network, Tensors
from omnibus_services.tts.piper.phonemizer import Phonemizer

_WARM_UP_TEXT = "This sentence warms the voice up, and checks it."


class Voice:
    def __init__(self, files: VoiceFiles, phonemizer: Phonemizer) -> None:
        settings = json.loads(files.config.read_bytes())
        self._config = PiperConfig.from_dict(settings)
        self.phoneme_ids = partial(phonemizer.phoneme_ids, files.config)
        self.language: str = settings.get("language", {}).get("code", self._config.espeak_voice)
        self.sample_rate = self._config.sample_rate
        self.speaker_ids = self._config.speaker_id_map if self._config.num_speakers > 1 else {}
        self.network = Network(files.graph)
        self.seconds_to_make_a_frame = self._warm_up()

    def settings(self, speaker_id: int | None = None) -> Tensors:
        config = self._config
        return {
            "scales": np.array([config.noise_scale, config.length_scale, config.noise_w_scale], np.float32),
            "sid": np.array([config.default_speaker_id if speaker_id is None else speaker_id], np.int64),
        }

    def _warm_up(self) -> float:
        """Check that this export may be run in windows, and measure what a frame costs on this machine."""
        ids = self.phoneme_ids(_WARM_UP_TEXT)[0]
        whole, windowed = (
            self.network.encode(ids, self.settings(), np.random.default_rng(0)) for _ in range(2)
        )
        frames = whole.frames_left
        halves = [self.network.decode(windowed, frames // 2), self.network.decode(windowed, frames)]
        started = time.thread_time()
        samples = self.network.decode(whole, frames)
        cost = (time.thread_time() - started) / frames
        if not np.allclose(np.concatenate(halves), samples, atol=1e-3):
            raise ValueError("its windows differ from one pass")
        return cost

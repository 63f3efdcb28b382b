"""Encodes reference audio as mels, and as content-style codes of its Whisper states and its chromagram."""

from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv1d, gelu
from transformers import WhisperConfig, WhisperFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from omnibus.encoders import Samples
from omnibus.errors import SetupError
from omnibus_services.engine.layers.codebooks import ResidualQuantizer
from omnibus_services.engine.layers.features import log_mel_spectrogram, resample
from omnibus_services.engine.layers.vocos import VocosBackbone
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.runtime.jobs import Call
from omnibus_services.tts.vevo2.chroma import chromagram
from omnibus_services.tts.vevo2.codec import Reference
from omnibus_services.tts.vevo2.files import FLOW, TOKENIZER, VOCODER, read_config
from omnibus_services.voices.voice import ReferenceEncoder

_WHISPER_RATE = 16_000


class _Features(NamedTuple):
    whisper_mels: Tensor
    chroma: Tensor
    mels: Tensor


class VevoReferenceEncoder(ReferenceEncoder):
    def __init__(self, model: str, folder: Path, whisper: Path, placement: Placement) -> None:
        self.model, self._placement = model, placement
        self._audio = read_config(folder / VOCODER / "config.json")["preprocess"]
        self.sample_rate = self._audio["sample_rate"]
        statistics = Weights(folder / FLOW / "whisper_stats.pt", placement)
        self._mean, self._deviation = statistics.put("mean"), statistics.put("std")

        config = WhisperConfig.from_pretrained(whisper)
        if config.d_model != len(self._mean):
            raise SetupError(f"{whisper} is not the Whisper of this checkpoint, which is Whisper medium.")
        self._extractor = WhisperFeatureExtractor(feature_size=config.num_mel_bins)
        weights = Weights(whisper, placement)
        self._whisper = weights.network("model.encoder", lambda: WhisperEncoder(config))
        weights.check_all_taken(under="model.encoder.")

        weights = Weights(folder / TOKENIZER, placement)
        self._whisper_proj = weights.linear("whisper_input_layer")
        self._chroma_proj = weights.linear("chromagram_input_layer")
        self._downsampling = [
            tuple(map(placement.put, weights.pair(f"downsample_layers.{n}"))) for n in (0, 2)
        ]
        self._encoder, self._out_proj = VocosBackbone(weights, "encoder.0"), weights.linear("encoder.1")
        self._quantizer = ResidualQuantizer.factorised(weights, "quantizer")
        weights.skip("decoder.", "upsample_layers.", "whisper_output_layer.", "chromagram_output_layer.")
        weights.check_all_taken()

    def preprocess(self, samples: Samples) -> _Features:
        audio, rate = self._audio, self.sample_rate
        framing = audio["n_fft"], audio["hop_size"]
        mels = log_mel_spectrogram(
            samples, rate, audio["num_mels"], *framing, fmin=audio["fmin"], fmax=audio["fmax"]
        )
        speech = resample(samples, rate, _WHISPER_RATE)
        return _Features(
            self._extractor(speech, sampling_rate=_WHISPER_RATE, return_tensors="pt").input_features,
            torch.from_numpy(chromagram(samples, rate, *framing)[: len(mels)]),
            (mels - audio["mel_mean"]) / audio["mel_var"] ** 0.5,
        )

    def encode(self, features: _Features, mode: str) -> Generator[Call, Any, Reference]:
        codes = yield Call(self._tokenize, features)
        return Reference(len(codes), codes, features.mels)

    @torch.inference_mode()
    def _tokenize(self, features: _Features) -> Tensor:
        put = self._placement.put
        states = self._whisper(put(features.whisper_mels)).last_hidden_state[:, : len(features.chroma)]
        hidden = self._whisper_proj((states - self._mean) / self._deviation)
        hidden = (hidden + self._chroma_proj(put(features.chroma))).mT
        for weight, bias in self._downsampling:
            hidden = gelu(conv1d(hidden, weight, bias, stride=2, padding=1))
        return self._quantizer(self._out_proj(self._encoder(hidden.mT))).flatten().cpu()

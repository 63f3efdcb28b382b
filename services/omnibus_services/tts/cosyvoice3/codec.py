"""Implements CosyVoice3's token-to-wav decoder (a flow and a vocoder), and its reference encoder."""

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from omnibus.encoders import Samples
from omnibus_services.engine.codec.streaming import CodecState
from omnibus_services.engine.codec.token2wav import DecodeChunk
from omnibus_services.engine.layers import campplus
from omnibus_services.engine.layers.features import log_mel_spectrogram, resample
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.onnx_session import OnnxEncoder
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.runtime.jobs import Call
from omnibus_services.tts.cosyvoice3 import flow, vocoder
from omnibus_services.tts.cosyvoice3.files import SPEECH_TOKENIZER
from omnibus_services.voices.voice import ReferenceEncoder

NO_REFERENCE = CodecState(
    [torch.zeros(0, dtype=torch.long), torch.zeros(0, flow.NUM_MELS), torch.zeros(campplus.WIDTH)]
)


class CosyVoiceCodecDecoder:
    """A reference's `buffers` are its speech tokens, its mel frames and its speaker embedding."""

    sample_rate, frame_samples = vocoder.RATE, 2 * vocoder.SAMPLES_PER_MEL
    block, lookahead, lag = flow.BLOCK_TOKENS, flow.LOOKAHEAD_TOKENS, -(-vocoder.RIGHT_CONTEXT // 2)

    def __init__(self, folder: Path, placement: Placement) -> None:
        weights = Weights(folder / "flow.pt", placement), Weights(folder / "hift.pt", placement.as_fp32)
        self._flow, self._vocoder = flow.CosyVoiceFlow(weights[0]), vocoder.HiFTVocoder(weights[1])
        self._device = placement.device
        for part in weights:
            part.check_all_taken()

    def decode(self, chunks: Sequence[DecodeChunk]) -> list[Samples]:
        starts = [max(2 * chunk.start - vocoder.LEFT_CONTEXT, 0) for chunk in chunks]  # in mel frames
        width = max(2 * chunk.stop - start for chunk, start in zip(chunks, starts, strict=True))
        width += vocoder.RIGHT_CONTEXT
        device = self._device
        positions = torch.tensor(starts, device=device)[:, None] + torch.arange(width, device=device)
        mels = _pad_to_length(self._generate_mels(chunks), max(starts) + width)
        waveforms = self._vocoder(mels.mT, positions).cpu().numpy()
        audio = []
        for waveform, chunk, start in zip(waveforms, chunks, starts, strict=True):
            context = (2 * chunk.start - start) * vocoder.SAMPLES_PER_MEL
            audio.append(waveform[context:][: (chunk.stop - chunk.start) * self.frame_samples])
        return audio

    def _generate_mels(self, chunks: Sequence[DecodeChunk]) -> list[Tensor]:
        ref_tokens, ref_mels, xvectors = zip(*(chunk.reference.buffers for chunk in chunks), strict=True)
        tokens = [
            torch.cat([prefix, torch.from_numpy(chunk.frames[:, 0]).long()])
            for prefix, chunk in zip(ref_tokens, chunks, strict=True)
        ]
        lengths = [2 * (chunk.reference.frames + chunk.settled) for chunk in chunks]
        inputs = (
            _pad_to_length(tokens, max(lengths) // 2 + self.lookahead, -1),
            _pad_to_length(ref_mels, max(lengths)),
            torch.stack(xvectors),
            torch.tensor(lengths),
        )
        mels = self._flow(*(tensor.to(self._device) for tensor in inputs))
        # A longer pass rounds the earlier mels differently, which would shift the phase, so they are cached.
        for chunk, row, prefix, length in zip(chunks, mels, ref_mels, lengths, strict=True):
            chunk.cached_mels.append(row[len(prefix) + sum(map(len, chunk.cached_mels)) : length].clone())
        return [torch.cat(chunk.cached_mels) for chunk in chunks]


class CosyVoiceReferenceEncoder(ReferenceEncoder):
    """Both of its networks are ONNX files, which run on the CPU."""

    sample_rate = vocoder.RATE

    def __init__(self, model: str, folder: Path) -> None:
        self.model = model
        self._speaker_encoder = campplus.CamPlusPlus(folder)
        self._tokenizer = OnnxEncoder(folder / SPEECH_TOKENIZER)
        self._feature_extractor = transformers.WhisperFeatureExtractor(feature_size=128)

    def preprocess(self, samples: Samples) -> CodecState:
        speech = resample(samples, self.sample_rate, campplus.RATE)
        features = self._feature_extractor(
            speech, sampling_rate=campplus.RATE, padding="longest", return_tensors="np"
        ).input_features
        tokens = torch.from_numpy(self._tokenizer(features, np.array([features.shape[2]], np.int32))).long()
        mels = log_mel_spectrogram(
            samples,
            self.sample_rate,
            flow.NUM_MELS,
            n_fft=4 * vocoder.SAMPLES_PER_MEL,
            hop=vocoder.SAMPLES_PER_MEL,
        )
        length = min(len(tokens), len(mels) // 2)
        return CodecState(
            [tokens[:length], mels[: 2 * length], torch.from_numpy(self._speaker_encoder(speech))], length
        )

    def encode(self, reference: CodecState, mode: str) -> Generator[Call, Any, CodecState]:
        yield from ()
        return reference


def _pad_to_length(rows: Sequence[Tensor], length: int, value: int = 0) -> Tensor:
    """Stack the rows, each padded or truncated to `length`."""
    return pad_sequence([*rows, rows[0].new_empty(length, *rows[0].shape[1:])], True, value)[:-1, :length]

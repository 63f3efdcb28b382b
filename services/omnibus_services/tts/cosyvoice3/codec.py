"""From speech tokens to sound in a sample's voice, and from a sample to what that needs."""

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
    [torch.zeros(0, dtype=torch.long), torch.zeros(0, flow.BANDS), torch.zeros(campplus.WIDTH)]
)


class Decoder:
    """A reference's `tails` are its tokens, its mels and its speaker's vector."""

    sample_rate, frame_samples = vocoder.RATE, 2 * vocoder.MEL_SAMPLES
    block, lookahead, lag = flow.BLOCK, flow.AHEAD, -(-vocoder.AHEAD // 2)

    def __init__(self, folder: Path, placement: Placement) -> None:
        weights = Weights(folder / "flow.pt", placement), Weights(folder / "hift.pt", placement.as_fp32)
        self._flow, self._vocoder = flow.Flow(weights[0]), vocoder.Vocoder(weights[1])
        self._device = placement.device
        for each in weights:
            each.check_all_taken()

    def decode(self, chunks: Sequence[DecodeChunk]) -> list[Samples]:
        firsts = [max(2 * each.start - vocoder.BEHIND, 0) for each in chunks]
        width = max(2 * each.stop - first for each, first in zip(chunks, firsts, strict=True)) + vocoder.AHEAD
        places = torch.tensor(firsts, device=self._device)[:, None] + torch.arange(width, device=self._device)
        sounds = self._vocoder(_padded(self._mels(chunks), max(firsts) + width).mT, places).cpu().numpy()
        return [
            sound[(2 * each.start - first) * vocoder.MEL_SAMPLES :][
                : (each.stop - each.start) * self.frame_samples
            ]
            for sound, each, first in zip(sounds, chunks, firsts, strict=True)
        ]

    def _mels(self, chunks: Sequence[DecodeChunk]) -> list[Tensor]:
        heard, known, vectors = zip(*(each.reference.buffers for each in chunks), strict=True)
        tokens = [
            torch.cat([first, torch.from_numpy(each.frames[:, 0]).long()])
            for first, each in zip(heard, chunks, strict=True)
        ]
        lengths = [2 * (each.reference.frames + each.settled) for each in chunks]
        inputs = (
            _padded(tokens, max(lengths) // 2 + self.lookahead, -1),
            _padded(known, max(lengths)),
            torch.stack(vectors),
            torch.tensor(lengths),
        )
        mels = self._flow(*(tensor.to(self._device) for tensor in inputs))
        # A longer pass rounds the earlier mels otherwise, which would shift the phase. So they are kept.
        for each, row, first, length in zip(chunks, mels, known, lengths, strict=True):
            each.cached_mels.append(row[len(first) + sum(map(len, each.cached_mels)) : length].clone())
        return [torch.cat(each.cached_mels) for each in chunks]


class Encoder(ReferenceEncoder):
    """Both its networks are ONNX files, which run on the CPU."""

    sample_rate = vocoder.RATE

    def __init__(self, model: str, folder: Path) -> None:
        self.model = model
        self._speaker, self._tokenizer = (
            campplus.CamPlusPlus(folder),
            OnnxEncoder(folder / SPEECH_TOKENIZER),
        )
        self._bands = transformers.WhisperFeatureExtractor(feature_size=128)

    def preprocess(self, samples: Samples) -> CodecState:
        speech = resample(samples, self.sample_rate, campplus.RATE)
        bands = self._bands(
            speech, sampling_rate=campplus.RATE, padding="longest", return_tensors="np"
        ).input_features
        tokens = torch.from_numpy(self._tokenizer(bands, np.array([bands.shape[2]], np.int32))).long()
        mels = log_mel_spectrogram(
            samples, self.sample_rate, flow.BANDS, n_fft=4 * vocoder.MEL_SAMPLES, hop=vocoder.MEL_SAMPLES
        )
        length = min(len(tokens), len(mels) // 2)
        return CodecState(
            [tokens[:length], mels[: 2 * length], torch.from_numpy(self._speaker(speech))], length
        )

    def encode(self, heard: CodecState, mode: str) -> Generator[Call, Any, CodecState]:
        yield from ()
        return heard


def _padded(rows: Sequence[Tensor], length: int, value: int = 0) -> Tensor:
    """Or cut."""
    return pad_sequence([*rows, rows[0].new_empty(length, *rows[0].shape[1:])], True, value)[:-1, :length]

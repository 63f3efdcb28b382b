"""Encodes reference audio as speech tokens (by Whisper-VQ), mels and a speaker embedding."""

from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, gelu, pad
from transformers import WhisperConfig, WhisperFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from omnibus.encoders import Samples
from omnibus.errors import SetupError
from omnibus_services.engine.layers import campplus
from omnibus_services.engine.layers.features import log_mel_spectrogram, resample
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.runtime.jobs import Call
from omnibus_services.tts.flow_reference import NUM_MELS, RATE, SAMPLES_PER_MEL, FlowReference
from omnibus_services.voices.voice import ReferenceEncoder

_ENCODER = "model.encoder"
_SAMPLES_PER_TOKEN = 640  # This is at 16 kHz.


class WhisperVQ:
    """Runs the first layers of Whisper's encoder, and quantises the mean of each pair of states."""

    def __init__(self, folder: Path, placement: Placement) -> None:
        config = WhisperConfig.from_pretrained(folder, attn_implementation="sdpa")
        if (config.pooling_type, config.pooling_kernel_size) != ("avg", 2):
            raise SetupError(f"{folder} must pool the mean of 2 states. No other speech tokenizer is served.")
        config.encoder_layers, self._block = config.quantize_position, config.quantize_causal_block_size
        self._extractor = WhisperFeatureExtractor(feature_size=config.num_mel_bins)

        def without_final_norm() -> WhisperEncoder:
            del (encoder := WhisperEncoder(config)).layer_norm
            return encoder

        weights = Weights(folder, placement)
        self._encoder = weights.network(_ENCODER, without_final_norm)
        self.codebook = weights.put(f"{_ENCODER}.codebook.weight")
        weights.skip(*(f"{_ENCODER}.{unused}" for unused in ("ema_", "embed_positions2.", "layer_norm.")))
        weights.check_all_taken(under=_ENCODER)

    def extract_features(self, speech: Samples) -> Any:
        """The speech is padded to a whole token, and not to Whisper's 30 s."""
        return self._extractor(
            speech,
            sampling_rate=campplus.RATE,
            padding="longest",
            pad_to_multiple_of=_SAMPLES_PER_TOKEN,
            return_attention_mask=True,
            return_tensors="pt",
        )

    @torch.inference_mode()
    def __call__(self, features: Any) -> Tensor:
        encoder, features = self._encoder, features.to(self.codebook.device)
        hidden = gelu(encoder.conv2(gelu(encoder.conv1(features.input_features)))).mT
        hidden = hidden + encoder.embed_positions.weight[: hidden.shape[1]]
        blocks = torch.arange(hidden.shape[1], device=hidden.device) // self._block
        mask = (blocks[:, None] >= blocks) & features.attention_mask[:, None, None, ::2].bool()
        for layer in encoder.layers:
            hidden = layer(hidden, mask)
        return torch.cdist(avg_pool1d(hidden[0].T, 2).T, self.codebook).argmin(1).cpu()


class GLMReferenceEncoder(ReferenceEncoder):
    """Its tokenizer is large, so it runs on the model's device."""

    sample_rate = RATE

    def __init__(self, model: str, tokenizer: WhisperVQ, speaker_encoder: Path) -> None:
        self.model = model
        self._tokenizer, self._speaker_encoder = tokenizer, campplus.CamPlusPlus(speaker_encoder)

    def preprocess(self, samples: Samples) -> tuple[FlowReference, Any]:
        speech = resample(samples, RATE, campplus.RATE)
        mels = log_mel_spectrogram(samples, RATE, NUM_MELS, 4 * SAMPLES_PER_MEL, SAMPLES_PER_MEL, fmax=8000)
        reference = FlowReference(mels=mels, speaker=torch.from_numpy(self._speaker_encoder(speech)))
        return reference, self._tokenizer.extract_features(speech)

    def encode(self, inputs: tuple[FlowReference, Any], mode: str) -> Generator[Call, Any, FlowReference]:
        reference, features = inputs
        tokens = yield Call(self._tokenizer, features)
        # The last token may reach past the mels. To the flow, zeros are unknown frames.
        mels = pad(reference.mels, (0, 0, 0, 2 * len(tokens) - len(reference.mels)))
        return replace(reference, frames=len(tokens), tokens=tokens, mels=mels)

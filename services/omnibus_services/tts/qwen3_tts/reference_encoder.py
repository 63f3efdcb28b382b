"""Encodes reference audio for the Base model: an x-vector, and codes that the speech continues."""

import math
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import MimiConfig, MimiModel
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from omnibus.encoders import Samples
from omnibus.errors import SetupError, format_list
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.decoder import CodecState
from omnibus_services.engine.layers.features import log_mel_spectrogram
from omnibus_services.engine.loading.weights import Weights, check_shapes
from omnibus_services.runtime.jobs import Call
from omnibus_services.tts.profiles import Profile, validate_tensor
from omnibus_services.tts.qwen3_tts.codec import Qwen3CodecDecoder
from omnibus_services.voices.voice import ReferenceEncoder, Voice

# The published configs give only the width of the x-vector.
_SPEAKER_ENCODER = {
    "mel_dim": 128,
    "enc_channels": [512, 512, 512, 512, 1536],
    "enc_kernel_sizes": [5, 3, 3, 3, 1],
    "enc_dilations": [1, 2, 3, 4, 1],
    "enc_attention_channels": 128,
    "enc_res2net_scale": 8,
    "enc_se_channels": 128,
}


@dataclass(frozen=True)
class Qwen3Reference:
    xvector: NDArray[np.float32] | None = None
    frames: NDArray[Any] | None = None
    codec_state: CodecState = field(default_factory=CodecState)


class Qwen3ReferenceEncoder(ReferenceEncoder):
    """Both networks run only once for each voice, so they are transformers' own, in float32."""

    def __init__(
        self,
        model: str,
        configs: tuple[dict[str, Any], dict[str, Any]],
        weights: tuple[Weights, Weights],
        codec: Qwen3CodecDecoder,
    ) -> None:
        """`configs` and `weights` are the talker's and the codec's."""
        sizes = SimpleNamespace(**_SPEAKER_ENCODER | configs[0]["speaker_encoder_config"])
        self.model = model
        self.sample_rate: int = configs[1]["input_sample_rate"]
        self.width: int = sizes.enc_dim
        self._codec = codec
        self._device = weights[0].placement.device
        self._speaker_encoder = ECAPA_TimeDelayNet(sizes)
        self._speaker_encoder.load_state_dict(weights[0].under("speaker_encoder."))
        self._speaker_encoder.to(self._device).eval()
        self._num_mels: int = sizes.mel_dim
        self._mimi = _load_mimi(configs[1]["encoder_config"], weights[1])

    def mode(self, request: SpeechRequest, voice: Voice) -> str:
        return "icl" if (voice.ref_text or "").strip() and not request.x_vector_only_mode else "xvec"

    def encode(self, samples: Samples, mode: str) -> Generator[Call, Any, Qwen3Reference]:
        xvector = yield Call(self._encode_speaker, samples)
        if mode == "xvec":
            return Qwen3Reference(xvector)
        frames = yield Call(self._encode_frames, samples)
        return Qwen3Reference(xvector, frames.numpy(), (yield Call(self._codec.codec_state, frames)))

    def voice_from_profile(self, profile: Profile) -> Voice:
        reference = Qwen3Reference(validate_tensor(profile, "speaker_embedding", self.width, rows=1)[0])
        if (mode := profile.mode or ("icl" if "ref_code" in profile.tensors else "xvec")) == "icl":
            frames = validate_tensor(profile, "ref_code", self._codec.frame_width)
            if not profile.ref_text or frames.min() < 0 or frames.max() >= self._codec.codebook_size:
                raise ValueError(
                    f"the mode icl needs a ref_text, and codes below {self._codec.codebook_size}"
                )
            reference = replace(
                reference, frames=frames, codec_state=self._codec.codec_state(torch.from_numpy(frames))
            )
        elif mode != "xvec":
            raise ValueError(f"its mode is {mode!r}, not xvec or icl")
        return Voice(ref_text=profile.ref_text, features=reference)

    @torch.inference_mode()
    def _encode_speaker(self, samples: Samples) -> NDArray[np.float32]:
        mels = log_mel_spectrogram(samples, self.sample_rate, self._num_mels, n_fft=1024, hop=256).to(
            self._device
        )
        xvector: NDArray[np.float32] = self._speaker_encoder(mels[None])[0].cpu().numpy()
        return xvector

    @torch.inference_mode()
    def _encode_frames(self, samples: Samples) -> Tensor:
        audio = torch.from_numpy(samples).to(self._device)[None, None]
        codes: Tensor = self._mimi.encode(audio, num_quantizers=self._codec.frame_width).audio_codes
        return codes[0].T[: math.ceil(len(samples) / self._codec.frame_samples)].cpu()


def _load_mimi(sizes: dict[str, Any], weights: Weights) -> Any:
    """Load Mimi without its decoder. As in the reference implementation, it attends to the whole clip."""
    config = MimiConfig(**sizes | {"sliding_window": sizes["max_position_embeddings"]})
    network: Any = MimiModel
    model, report = network.from_pretrained(
        None,
        config=config,
        state_dict=weights.under("encoder."),
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    check_shapes(report, "The codec's encoder")
    # Later versions of transformers keep all of these under the first prefix.
    unused = ("decoder.", "decoder_transformer.", "upsample.")
    if missing := [name for name in report["missing_keys"] if not name.startswith(unused)]:
        raise SetupError(
            f"The codec's encoder lacks the tensors {format_list(missing, limit=3)}. Download it again."
        )
    model.decoder = None
    return model.to(weights.placement.device).eval()

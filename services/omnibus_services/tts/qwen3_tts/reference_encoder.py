"""What the Base model clones from: a speaker's vector, and the codes of a sample that it goes on from."""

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
from omnibus_services.engine.codec.streaming import CodecState
from omnibus_services.engine.layers.features import log_mel_spectrogram
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.runtime.jobs import Call
from omnibus_services.tts.profiles import Profile, checked_tensor
from omnibus_services.tts.qwen3_tts.codec import CodecDecoder
from omnibus_services.voices.voice import ReferenceEncoder, Voice

# The published configs give only the width of the vector.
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
class Reference:
    vector: NDArray[np.float32] | None = None
    frames: NDArray[Any] | None = None
    codec_state: CodecState = field(default_factory=CodecState)


class ReferenceEncoder(ReferenceEncoder):
    """Its two networks run once a voice, so they are transformers' own, in float32."""

    def __init__(
        self,
        model: str,
        configs: tuple[dict[str, Any], dict[str, Any]],
        weights: tuple[Weights, Weights],
        codec: CodecDecoder,
    ) -> None:
        """`configs` and `weights` are the talker's and the codec's."""
        sizes = SimpleNamespace(**_SPEAKER_ENCODER | configs[0]["speaker_encoder_config"])
        self.model = model
        self.sample_rate: int = configs[1]["input_sample_rate"]
        self.width: int = sizes.enc_dim
        self._codec = codec
        self._device = weights[0].placement.device
        self._speaker = ECAPA_TimeDelayNet(sizes)
        self._speaker.load_state_dict(weights[0].under("speaker_encoder."))
        self._speaker.to(self._device).eval()
        self._bands: int = sizes.mel_dim
        self._mimi = _mimi(configs[1]["encoder_config"], weights[1])

    def mode(self, request: SpeechRequest, voice: Voice) -> str:
        return "icl" if (voice.ref_text or "").strip() and not request.x_vector_only_mode else "xvec"

    def encode(self, samples: Samples, mode: str) -> Generator[Call, Any, Reference]:
        vector = yield Call(self._vector, samples)
        if mode == "xvec":
            return Reference(vector)
        frames = yield Call(self._frames, samples)
        return Reference(vector, frames.numpy(), (yield Call(self._codec.codec_state, frames)))

    def profiled(self, profile: Profile) -> Voice:
        reference = Reference(checked_tensor(profile, "speaker_embedding", self.width, rows=1)[0])
        if (mode := profile.mode or ("icl" if "ref_code" in profile.tensors else "xvec")) == "icl":
            frames = checked_tensor(profile, "ref_code", self._codec.frame_width)
            if not profile.ref_text or frames.min() < 0 or frames.max() >= self._codec.codes:
                raise ValueError(f"the mode icl needs a ref_text, and codes below {self._codec.codes}")
            reference = replace(
                reference, frames=frames, codec_state=self._codec.codec_state(torch.from_numpy(frames))
            )
        elif mode != "xvec":
            raise ValueError(f"its mode is {mode!r}, not xvec or icl")
        return Voice(ref_text=profile.ref_text, features=reference)

    @torch.inference_mode()
    def _vector(self, samples: Samples) -> NDArray[np.float32]:
        mels = log_mel_spectrogram(samples, self.sample_rate, self._bands, n_fft=1024, hop=256).to(
            self._device
        )
        vector: NDArray[np.float32] = self._speaker(mels[None])[0].cpu().numpy()
        return vector

    @torch.inference_mode()
    def _frames(self, samples: Samples) -> Tensor:
        sound = torch.from_numpy(samples).to(self._device)[None, None]
        codes: Tensor = self._mimi.encode(sound, num_quantizers=self._codec.frame_width).audio_codes
        return codes[0].T[: math.ceil(len(samples) / self._codec.frame_samples)].cpu()


def _mimi(sizes: dict[str, Any], weights: Weights) -> Any:
    """The encoder is Mimi without its decoder. The makers' library lets it attend to the whole clip."""
    config = MimiConfig(**sizes | {"sliding_window": sizes["max_position_embeddings"]})
    network: Any = MimiModel
    model, report = network.from_pretrained(
        None,
        config=config,
        state_dict=weights.under("encoder."),
        dtype=torch.float32,
        output_loading_info=True,
    )
    unused = ("decoder.", "decoder_transformer.", "upsample.")  # a later transformers has all in the first
    if missing := [name for name in report["missing_keys"] if not name.startswith(unused)]:
        raise SetupError(
            f"The codec's encoder lacks the tensors {format_list(missing, limit=3)}. Download it again."
        )
    model.decoder = None
    return model.to(weights.placement.device).eval()

"""Implements Covo-Audio's token-to-wav decoder: a flow, and a causal BigVGAN."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from omnibus.errors import SetupError
from omnibus_services.engine.codec.decoder import CodecState
from omnibus_services.engine.codec.padded_batch import PaddedBatch
from omnibus_services.engine.codec.segments import Decoding
from omnibus_services.engine.layers.bigvgan import BigVGAN
from omnibus_services.engine.loading.device import Placement, make_generator
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.spec import explain_load_errors
from omnibus_services.tts.covo_audio.files import CONFIG, DECODER, STATISTICS, VOICE_FILES
from omnibus_services.tts.covo_audio.flow import CovoFlow

_KEY_RENAMES = {
    r"^(model\.)?(module\.)?": "",
    # The vocoder is the decoder of a VAE, whose other parts only training needs.
    r"^wavegan\.(?=(conv_pre|ups|resblocks|activation_post|conv_post)\.)": "vocoder.",
}


@dataclass(frozen=True, kw_only=True)
class CovoVoice(CodecState):
    codes: Tensor
    latents: Tensor
    speaker: Tensor


class CovoCodec:
    def __init__(self, checkpoint: Path, folder: Path, placement: Placement) -> None:
        with explain_load_errors(folder / CONFIG, "JSON"):
            config = json.loads((folder / CONFIG).read_bytes())
        self._sizes, weights = config["model"]["token2latent"], Weights(checkpoint / DECODER, placement)
        weights.rename(_KEY_RENAMES)
        self.flow = CovoFlow(self._sizes, config["inference"], weights.part("token2latent."))
        vocoder_weights = weights.part("vocoder.")
        vocoder = BigVGAN(config["model"]["wavegan"], vocoder_weights, centred_input=True)
        weights.skip("wavegan.")
        for part in (weights, vocoder_weights):
            part.check_all_taken()
        self._mean, self._variance = _read_array(checkpoint / STATISTICS).view(2, -1)
        self.sample_rate: int = config["data"]["audio"]["sample_rate"]
        self.frame_samples = self.flow.latents_per_code * vocoder.hop_length
        self._encode = PaddedBatch(self.flow.encode, placement, "Flow encoder")
        self._velocity = PaddedBatch(self.flow.velocity, placement, "Flow step")
        self._vocoder = vocoder.in_windows(self.sample_rate)

    def read_voice(self, folder: Path) -> CovoVoice:
        codes, latents, speaker = (_read_array(folder / name).flatten() for name in VOICE_FILES)
        width, ratio = self._sizes["z_dim"], self.flow.latents_per_code
        if (
            not ((codes >= 0) & (codes < self.flow.num_codes)).all()
            or len(latents) % width
            or abs(len(latents) // width - ratio * len(codes)) >= ratio
            or len(speaker) != self._sizes["spkr_embed_dim"]
        ):
            raise SetupError(
                f"The voice in {folder} must have codes below {self.flow.num_codes}, {ratio} latents of "
                f"{width} values for each code, and an embedding of {self._sizes['spkr_embed_dim']} values."
            )
        return CovoVoice(codes=codes.long(), latents=latents.view(-1, width), speaker=speaker)

    def decode(self, frames: Tensor, voice: CovoVoice) -> Decoding:
        codes = torch.cat([voice.codes, frames[:, 0].long()])
        length, steps = self.flow.latents_per_code * len(codes), self.flow.steps
        conditions = {
            "encoded": (yield from self._encode(length, codes=codes)),
            "known": pad(voice.latents, (0, 0, 0, length - len(voice.latents))),
            "speaker": voice.speaker,
        }
        latents = torch.randn(length, len(self._mean), generator=make_generator(voice.seed))
        for start, middle in torch.arange(2 * steps).view(-1, 2):  # This is the midpoint method.
            velocity = yield from self._velocity(length, latents=latents, time=start, **conditions)
            halfway = latents + velocity / (2 * steps)
            velocity = yield from self._velocity(length, latents=halfway, time=middle, **conditions)
            latents = latents + velocity / steps
        yield from self._vocoder(self._mean + self._variance.sqrt() * latents[len(voice.latents) :])


def _read_array(path: Path) -> Tensor:
    with explain_load_errors(path, "an array of finite numbers"):
        return torch.from_numpy(np.asarray_chkfinite(np.load(path), np.float32, "C"))

"""Turns a sentence's semantic codes into audio: features, then mels from the flow, then BigVGAN."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d

from omnibus_services.engine.codec.decoder import CodecState
from omnibus_services.engine.codec.padded_batch import PaddedBatch
from omnibus_services.engine.codec.segments import Decoding
from omnibus_services.engine.layers.bigvgan import BigVGAN
from omnibus_services.engine.layers.codebooks import ResidualQuantizer
from omnibus_services.engine.layers.padding import valid_frames
from omnibus_services.engine.layers.vocos import VocosBackbone
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.tts.indextts import files
from omnibus_services.tts.indextts.flow import IndexFlow, LengthRegulator
from omnibus_services.tts.indextts.gpt import IndexGPT

RATE, HOP = 22_050, 256
_MELS_PER_FEATURE = 1.72


@dataclass(frozen=True, kw_only=True)
class IndexCodecState(CodecState):
    prompt: Tensor  # This is the GPT's. The next three are the reference's.
    speaker: Tensor
    mels: Tensor
    content: Tensor
    speed: float


class IndexCodec:
    """Version 2 has a code for each feature, and adds the GPT's state. 2.5 decodes a code to two features."""

    sample_rate = RATE

    def __init__(self, config: Mapping[str, Any], folder: Path, gpt: IndexGPT, placement: Placement) -> None:
        self._gpt, self._is_version_2, fp32 = gpt, files.is_version_2(folder), placement.as_fp32
        self.frame_samples = (1 if self._is_version_2 else 2) * _MELS_PER_FEATURE * HOP
        s2mel = Weights(folder / "s2mel.pth", fp32).part("net.")
        s2mel.rename({r"^(\w+)\.module\.": r"\1."})  # Distributed training leaves this in the names.
        self.regulator = LengthRegulator(s2mel.part("length_regulator."))
        self.flow = IndexFlow(config["DiT"], s2mel.part("cfm.estimator.", placement))
        codec, half = Weights(files.codec_file(folder), fp32), "encoder"
        if self._is_version_2:
            self._latent_projs = [s2mel.linear(f"gpt_layer.{n}") for n in range(3)]
        else:
            codec, half = codec.part("model."), "decoder"
            self._upsample = tuple(map(fp32.put, codec.pair("up")))
        # Version 2 runs only the codec's encoder, on the reference. 2.5 runs only its decoder.
        self._vocos, self._vocos_proj = VocosBackbone(codec, f"{half}.0"), codec.linear(f"{half}.1")
        self._quantizer = ResidualQuantizer.factorised(codec, "quantizer")
        codec.skip("down.", "decoder." if self._is_version_2 else "encoder.")
        codec.check_all_taken()
        run = self._add_latents if self._is_version_2 else self._decode_codes
        self._features = PaddedBatch(run, fp32, "Semantic codec")
        source = files.bigvgan_folder(folder)
        weights = Weights(source / files.BIGVGAN, fp32).part("generator.")
        bigvgan = BigVGAN(json.loads((source / "config.json").read_bytes()), weights)
        weights.check_all_taken()
        self.vocoder = bigvgan.in_windows(RATE)

    def quantize(self, features: Tensor) -> Tensor:
        return self._quantizer.codebooks(self._quantizer(self._vocos_proj(self._vocos(features))))

    def decode(self, frames: Tensor, state: IndexCodecState) -> Decoding:
        codes = frames.long()
        if self._is_version_2:
            latents = yield from self._gpt.latents(state.prompt, codes[:, 0])
            features = yield from self._features(len(codes), codes=codes, latents=latents)
        else:
            features = yield from self._features(2 * len(codes), codes=codes)
        content = yield from self.regulator(
            features, int(len(features) * _MELS_PER_FEATURE * (1 / state.speed))
        )
        mels = yield from self.flow(
            torch.cat([state.content, content]), state.mels, state.speaker, state.seed
        )
        yield from self.vocoder(mels)

    def _add_latents(self, codes: Tensor, latents: Tensor, lengths: Tensor) -> Tensor:
        for project in self._latent_projs:
            latents = project(latents)
        return self._quantizer.codebooks(codes) + latents

    def _decode_codes(self, codes: Tensor, lengths: Tensor) -> Tensor:
        hidden = self._vocos_proj(self._vocos(self._quantizer.codebooks(codes), lengths // 2))
        hidden = hidden.repeat_interleave(2, 1)
        weight, bias = self._upsample
        return conv1d((hidden * valid_frames(hidden, lengths)).mT, weight, bias, padding=1).mT

"""Implements the audio decoder, which has one vocoder for the built-in voices and another for cloning."""

from functools import partial

import torch
from torch import Tensor

from omnibus.encoders import Samples
from omnibus_services.audio_decoder.stage import SHORT_CHUNK, VocoderAdapter
from omnibus_services.engine.layers.bigvgan import BigVGAN
from omnibus_services.engine.loading.device import choose_placement
from omnibus_services.omni.hyperclovax.archives import TorchServeArchive, read_archive
from omnibus_services.omni.hyperclovax.files import CLONING, FIXED_VOICES, fetch
from omnibus_services.omni.hyperclovax.prompt import LANGUAGES
from omnibus_services.omni.hyperclovax.speaker_encoder import EcapaSpeakerEncoder
from omnibus_services.runtime.jobs import Batched, Call, run_calls
from omnibus_services.spec import ModelSpec
from omnibus_services.voices.voice import TTSCapabilities, Voice

_DEFAULT_VOICE = "fkms"
_MAX_BATCH = 16

# A chunk holds units with their context, the speaker embedding, and the span of units to decode.
_UnitChunk = tuple[list[int], Tensor, int, int]


class UnitVocoder(BigVGAN):
    def __init__(self, archive: TorchServeArchive) -> None:
        config, weights = archive.config, archive.weights
        weights.rename({r"^((?:conv_p|ups|resblocks).*)\.(?:de)?conv\.": r"\1."})
        super().__init__(config, weights, upsample_padding="replicate")
        self.unit_embeddings = weights.put("unit_emb.weight") * config["unit_emb_dim"] ** -0.5

    def inputs(self, units: Tensor, speakers: Tensor) -> Tensor:
        """Build the first layer's input from units [rows, time] and speaker embeddings [rows, width]."""
        speakers = speakers[:, None].expand(-1, units.shape[1], -1)
        return torch.cat([self.unit_embeddings[units], speakers], -1).transpose(1, 2)


class HyperClovaxAudioDecoder(VocoderAdapter):
    def __init__(self, model: str, fixed: TorchServeArchive, cloning: TorchServeArchive) -> None:
        self.fixed, self.cloning = UnitVocoder(fixed), UnitVocoder(cloning)
        self.cloner = EcapaSpeakerEncoder(model, cloning)
        self._speakers = dict(zip(fixed.speakers, fixed.weights.put("spk_emb.weight"), strict=False))
        for archive in (fixed, cloning):
            archive.weights.check_all_taken("pad_buffer", "num_batches_tracked")
        self.sample_rate = fixed.config["sampling_rate"]
        self.codebook_size = len(self.fixed.unit_embeddings)
        self.capabilities = TTSCapabilities(
            supported_speakers=tuple(sorted(self._speakers, key=_DEFAULT_VOICE.__ne__)),
            supported_languages=LANGUAGES,
            codec_frame_rate=self.sample_rate / self.fixed.hop_length,
            reference_audio=True,
        )
        self._decode = {
            vocoder: Batched(partial(_decode, vocoder), _MAX_BATCH, stateless=True)
            for vocoder in (self.fixed, self.cloning)
        }

    def lookahead(self, voice: Voice) -> int:
        return self._vocoder_for(voice).right_context

    def chunk_call(self, voice: Voice, units: list[int], start: int, stop: int) -> Call:
        vocoder = self._vocoder_for(voice)
        first, last = max(start - vocoder.left_context, 0), stop + vocoder.right_context
        speaker = self._speakers[voice.name] if voice.name else voice.features
        with_context, span = units[first:last], (start - first, stop - first)
        return Call(self._decode[vocoder], (with_context, speaker, *span), key=(len(with_context), span))

    def _vocoder_for(self, voice: Voice) -> UnitVocoder:
        return self.fixed if voice.name else self.cloning


@torch.inference_mode()
def _decode(vocoder: UnitVocoder, chunks: list[_UnitChunk]) -> list[Samples]:
    units, speakers, (start, *_), (stop, *_) = zip(*chunks, strict=True)
    inputs = vocoder.inputs(torch.tensor(units, device=speakers[0].device), torch.stack(speakers))
    return list(vocoder(inputs, start, stop).float().cpu().numpy())


def load(spec: ModelSpec) -> HyperClovaxAudioDecoder:
    folder, placement = fetch(spec), choose_placement(spec, gpu_dtype=torch.float32)
    decoder = HyperClovaxAudioDecoder(
        spec.source, *(read_archive(folder / name, placement) for name in (FIXED_VOICES, CLONING))
    )
    voice = Voice(decoder.capabilities.supported_speakers[0])
    warm_up = decoder.chunk_call(voice, [0] * (SHORT_CHUNK + decoder.lookahead(voice)), 0, SHORT_CHUNK)
    run_calls([warm_up], lambda _: None)
    return decoder

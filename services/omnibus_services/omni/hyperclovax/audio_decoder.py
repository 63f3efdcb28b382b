"""Implements the audio decoder, which has one vocoder for the built-in voices and another for cloning."""

from functools import partial

import torch
from torch import Tensor

from omnibus.encoders import Samples
from omnibus_services.audio_decoder.stage import SHORT_CHUNK, VocoderAdapter
from omnibus_services.engine.codec.chunked_decode import decode_chunk, input_spans
from omnibus_services.engine.loading.device import choose_placement
from omnibus_services.omni.hyperclovax.archives import TorchServeArchive, read_archive
from omnibus_services.omni.hyperclovax.bigvgan import BigVGAN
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


class HyperClovaxAudioDecoder(VocoderAdapter):
    def __init__(self, model: str, fixed: TorchServeArchive, cloning: TorchServeArchive) -> None:
        self.fixed, self.cloning = BigVGAN(fixed), BigVGAN(cloning)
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
        vocoder = self._vocoder_for(voice)
        return input_spans(vocoder.layers, 0, vocoder.hop_length)[0][1] - 1

    def chunk_call(self, voice: Voice, units: list[int], start: int, stop: int) -> Call:
        vocoder = self._vocoder_for(voice)
        hop = vocoder.hop_length
        first, last = input_spans(vocoder.layers, start * hop, stop * hop)[0]
        speaker = self._speakers[voice.name] if voice.name else voice.features
        with_context, span = units[first:last], (start - first, stop - first)
        return Call(self._decode[vocoder], (with_context, speaker, *span), key=(len(with_context), span))

    def _vocoder_for(self, voice: Voice) -> BigVGAN:
        return self.fixed if voice.name else self.cloning


@torch.inference_mode()
def _decode(vocoder: BigVGAN, chunks: list[_UnitChunk]) -> list[Samples]:
    units, speakers, (start, *_), (stop, *_) = zip(*chunks, strict=True)
    inputs = vocoder.inputs(torch.tensor(units, device=speakers[0].device), torch.stack(speakers))
    waveforms = decode_chunk(vocoder.layers, inputs, start * vocoder.hop_length, stop * vocoder.hop_length)
    return list(waveforms[:, 0].float().cpu().numpy())


def load(spec: ModelSpec) -> HyperClovaxAudioDecoder:
    folder, placement = fetch(spec), choose_placement(spec, gpu_dtype=torch.float32)
    decoder = HyperClovaxAudioDecoder(
        spec.source, *(read_archive(folder / name, placement) for name in (FIXED_VOICES, CLONING))
    )
    voice = Voice(decoder.capabilities.supported_speakers[0])
    warm_up = decoder.chunk_call(voice, [0] * (SHORT_CHUNK + decoder.lookahead(voice)), 0, SHORT_CHUNK)
    run_calls([warm_up], lambda _: None)
    return decoder

"""The audio decoder: one vocoder for the fixed voices, and another that clones."""

from functools import partial

import torch
from torch import Tensor

from omnibus.encoders import Samples
from omnibus_services.audio_decoder.stage import SHORT_WINDOW, Vocoder
from omnibus_services.engine.codec.chunked_decode import decode_chunk, input_spans
from omnibus_services.engine.loading.device import choose_placement
from omnibus_services.omni.hyperclovax.archives import Archive, read_archive
from omnibus_services.omni.hyperclovax.bigvgan import BigVGAN
from omnibus_services.omni.hyperclovax.files import CLONING, FIXED_VOICES, fetch
from omnibus_services.omni.hyperclovax.prompt import LANGUAGES
from omnibus_services.omni.hyperclovax.speaker_encoder import SpeakerEncoder
from omnibus_services.runtime.jobs import Batched, Call, run_calls
from omnibus_services.spec import ModelSpec, loading
from omnibus_services.voices.voice import TTSCapabilities, Voice

_DEFAULT_VOICE = "fkms"
_MAX_BATCH = 16

_Window = tuple[list[int], Tensor, int, int]  # units with their context, the speaker, and the span to decode


class AudioDecoder(Vocoder):
    def __init__(self, model: str, fixed: Archive, cloning: Archive) -> None:
        self.fixed, self.cloning = BigVGAN(fixed), BigVGAN(cloning)
        self.cloner = SpeakerEncoder(model, cloning)
        self._speakers = dict(zip(fixed.speakers, fixed.weights.put("spk_emb.weight"), strict=False))
        for archive in (fixed, cloning):
            archive.weights.check_all_taken("pad_buffer", "num_batches_tracked")
        self.sample_rate = fixed.config["sampling_rate"]
        self.units = len(self.fixed.units)
        self.capabilities = TTSCapabilities(
            supported_speakers=tuple(sorted(self._speakers, key=_DEFAULT_VOICE.__ne__)),
            supported_languages=LANGUAGES,
            codec_frame_rate=self.sample_rate / self.fixed.unit_samples,
            reference_audio=True,
        )
        self._decode = {
            network: Batched(partial(_decode, network), _MAX_BATCH, stateless=True)
            for network in (self.fixed, self.cloning)
        }

    def lookahead(self, voice: Voice) -> int:
        network = self._network(voice)
        return input_spans(network.layers, 0, network.unit_samples)[0][1] - 1

    def window(self, voice: Voice, units: list[int], start: int, stop: int) -> Call:
        network = self._network(voice)
        first, last = input_spans(network.layers, start * network.unit_samples, stop * network.unit_samples)[
            0
        ]
        speaker = self._speakers[voice.name] if voice.name else voice.features
        seen, span = units[first:last], (start - first, stop - first)
        return Call(self._decode[network], (seen, speaker, *span), key=(len(seen), span))

    def _network(self, voice: Voice) -> BigVGAN:
        return self.fixed if voice.name else self.cloning


@torch.inference_mode()
def _decode(network: BigVGAN, windows: list[_Window]) -> list[Samples]:
    units, speakers, (start, *_), (stop, *_) = zip(*windows, strict=True)
    inputs = network.inputs(torch.tensor(units, device=speakers[0].device), torch.stack(speakers))
    sound = decode_chunk(network.layers, inputs, start * network.unit_samples, stop * network.unit_samples)
    return list(sound[:, 0].float().cpu().numpy())


def load(spec: ModelSpec) -> AudioDecoder:
    torch.backends.cudnn.allow_tf32 = False  # whose rounding would differ from window to window
    folder, placement = fetch(spec), choose_placement(spec, gpu_dtype=torch.float32)
    with loading(folder / FIXED_VOICES, "HyperCLOVAX's audio decoder"):
        decoder = AudioDecoder(
            spec.source, *(read_archive(folder / name, placement) for name in (FIXED_VOICES, CLONING))
        )
    voice = Voice(decoder.capabilities.supported_speakers[0])
    warm_up = decoder.window(voice, [0] * (SHORT_WINDOW + decoder.lookahead(voice)), 0, SHORT_WINDOW)
    run_calls([warm_up], lambda _: None)
    return decoder

"""Encodes a recording for IndexTTS: its voice and emotion for the GPT, and what the flow continues."""

from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import conv2d, gelu, rms_norm
from transformers import SeamlessM4TFeatureExtractor, Wav2Vec2BertConfig, Wav2Vec2BertModel

from omnibus.encoders import Samples
from omnibus_services.engine.layers import campplus
from omnibus_services.engine.layers.attention import grouped_attention
from omnibus_services.engine.layers.campplus_torch import TorchCamPlusPlus
from omnibus_services.engine.layers.conformer import Conformer
from omnibus_services.engine.layers.features import log_mel_spectrogram, resample
from omnibus_services.engine.layers.norm import load_layer_norm
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.runtime.jobs import Call
from omnibus_services.tts.indextts import files
from omnibus_services.tts.indextts.codec import HOP, RATE, IndexCodec
from omnibus_services.tts.indextts.flow import NUM_MELS
from omnibus_services.voices.voice import ReferenceEncoder

_MAX_SECONDS = 15
_W2V_BERT_LAYERS = 17  # The features are this layer's output, so the later ones are never loaded.
_PERCEIVER_HEAD_DIM = 64


@dataclass(frozen=True)
class IndexReference:
    """All of it is float32 on the host."""

    voice: Tensor  # These vectors open the prompt, once the emotion is added to each.
    emotion: Tensor
    speaker: Tensor  # This is CAM++'s embedding.
    mels: Tensor
    content: Tensor  # This has the semantic features for each frame of `mels`.

    @classmethod
    def blank(cls, width: int) -> Self:
        """Only the warm-up speaks without a recording."""
        shapes = ((1, width), (width,), (campplus.WIDTH,), (0, NUM_MELS), (0,))
        return cls(*map(torch.zeros, shapes))


class IndexReferenceEncoder(ReferenceEncoder):
    sample_rate = RATE

    def __init__(self, model: str, folder: Path, gpt: Weights, codec: IndexCodec) -> None:
        """Takes the encoders among `gpt`'s tensors."""
        self.model, self._codec, placement = model, codec, gpt.placement.as_fp32
        self._put, self._extractor = placement.put, SeamlessM4TFeatureExtractor(padding_value=1)
        self._w2v_bert = _load_w2v_bert(files.w2v_bert_folder(folder), placement)
        statistics = Weights(folder / files.STATISTICS, placement)
        self._mean, self._deviation = statistics.put("mean"), statistics.put("var").sqrt()
        self._campplus = TorchCamPlusPlus(Weights(files.campplus_file(folder), placement))
        emotion = gpt.part("emo", placement)
        self._emotion = _Summariser(
            emotion.part("_conditioning_encoder."), emotion.part("_perceiver_encoder.")
        )
        self._emotion_projs = emotion.linear("vec_layer"), emotion.linear("_layer")
        emotion.check_all_taken()
        self._summarise_voice = None
        if files.is_version_2(folder):
            parts = (gpt.part(f"{name}_encoder.", placement) for name in ("conditioning", "perceiver"))
            self._summarise_voice = _Summariser(*parts)
        else:
            self._speaker_proj = gpt.part("spk_emb_", placement).linear("proj")

    def preprocess(self, samples: Samples) -> tuple[Samples, Any, Tensor]:
        samples = samples[: _MAX_SECONDS * RATE]
        speech = resample(samples, RATE, campplus.RATE)
        bands = self._extractor(speech, sampling_rate=campplus.RATE, return_tensors="pt")
        return speech, bands, log_mel_spectrogram(samples, RATE, NUM_MELS, n_fft=4 * HOP, hop=HOP)

    def encode(self, inputs: tuple[Samples, Any, Tensor], mode: str) -> Generator[Call, Any, IndexReference]:
        speech, bands, mels = inputs
        features = yield Call(self._run_w2v_bert, bands)
        voice, emotion, speaker, features = yield Call(self._describe, (speech, features))
        content = yield from self._codec.regulator(features, len(mels))
        return IndexReference(voice, emotion, speaker, mels, content.clone())

    @torch.inference_mode()
    def _run_w2v_bert(self, bands: Any) -> Tensor:
        hidden: Tensor = self._w2v_bert(**bands.to(self._mean.device)).last_hidden_state
        return (hidden - self._mean) / self._deviation

    @torch.inference_mode()
    def _describe(self, inputs: tuple[Samples, Tensor]) -> list[Tensor]:
        speech, features = inputs
        speaker, emotion = torch.from_numpy(self._campplus(speech)), self._emotion(features)
        for project in self._emotion_projs:
            emotion = project(emotion)
        if self._summarise_voice:
            voice, features = self._summarise_voice(features), self._codec.quantize(features)
        else:
            voice = self._speaker_proj(self._put(speaker)[None])
        return [each.cpu() for each in (voice, emotion[0], speaker, features[0])]


def _load_w2v_bert(folder: Path, placement: Placement) -> Any:
    config = Wav2Vec2BertConfig.from_pretrained(folder)
    config.num_hidden_layers = min(config.num_hidden_layers, _W2V_BERT_LAYERS)
    with torch.device("meta"):  # This spares drawing random weights.
        network = Wav2Vec2BertModel(config)
    return Weights(folder, placement).network("", lambda: network)


class _Summariser:
    """A conformer reads the features at half their rate, and a perceiver's few latents attend to it."""

    def __init__(self, conformer: Weights, perceiver: Weights) -> None:
        self._subsample = tuple(map(conformer.placement.put, conformer.pair("embed.conv.0")))
        self._in_proj, self._norm = conformer.linear("embed.out.0"), load_layer_norm(conformer, "after_norm")
        self._conformer = Conformer(conformer, "encoders", 1e-5, conformer.take("embed.pos_enc.pe")[0])
        self._context_proj, self._latents = perceiver.linear("proj_context"), perceiver.put("latents")
        self._layers = [
            [
                perceiver.linear(f"layers.{n}.{part}")
                for part in ("0.to_q", "0.to_kv", "0.to_out", "1.0", "1.2")
            ]
            for n in range(perceiver.count("layers"))
        ]
        self._gain = perceiver.put("norm.gamma")
        conformer.check_all_taken()
        perceiver.check_all_taken()

    def __call__(self, features: Tensor) -> Tensor:
        """Map one recording's [1, time, width] to [latents, width]."""
        hidden = conv2d(features[:, None], self._subsample[0], self._subsample[1], stride=2).relu_()
        hidden = self._in_proj(hidden.transpose(1, 2).flatten(2))
        lengths = torch.full((1,), hidden.shape[1], device=hidden.device)
        context = self._context_proj(self._norm(self._conformer(hidden * hidden.shape[2] ** 0.5, lengths)))
        latents = self._latents[None]
        for to_queries, to_kv, out_proj, up_proj, down_proj in self._layers:
            queries = torch.unflatten(to_queries(latents), 2, (-1, _PERCEIVER_HEAD_DIM))
            kv = torch.unflatten(to_kv(torch.cat([latents, context], 1)), 2, (2, -1, _PERCEIVER_HEAD_DIM))
            latents = latents + out_proj(grouped_attention(queries, *kv.permute(2, 0, 3, 1, 4)))
            values, gate = up_proj(latents).chunk(2, 2)
            latents = latents + down_proj(values * gelu(gate))
        return rms_norm(latents[0], self._gain.shape, self._gain, 1e-12)

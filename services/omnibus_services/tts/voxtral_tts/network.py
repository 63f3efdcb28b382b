"""A Mistral picks a frame's semantic code, and a small flow solves for its acoustic values."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from omnibus_services.engine.diffusion.flow_matching import euler_solve
from omnibus_services.engine.diffusion.guidance import append_unconditional
from omnibus_services.engine.diffusion.time_embedding import sinusoidal_embedding
from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.attention import BidirectionalAttention
from omnibus_services.engine.layers.codebooks import CodebookEmbedding
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import NO_FRAME, FrameModel
from omnibus_services.engine.transformer import Transformer, TransformerConfig, rotary_frequencies
from omnibus_services.tts.frame_cache import allocate_kv_cache
from omnibus_services.tts.frame_options import FrameOptions

FRAME = -1  # in place of a token, where a position is a frame
_SPECIALS = 2  # before the codes of each book: empty, and the end
_FLOW = "acoustic_transformer"


def layout_of(sizes: dict[str, Any], layers: int) -> TransformerConfig:
    return TransformerConfig(
        layers, sizes["n_heads"], sizes["n_kv_heads"], sizes["head_dim"], sizes.get("norm_eps", 1e-5), None
    )


class Network(FrameModel):
    def __init__(self, params: dict[str, Any], weights: Weights, options: FrameOptions) -> None:
        audio, placement = params["multimodal"]["audio_model_args"], weights.placement
        self.width: int = params["dim"]
        self.values: int = audio["n_acoustic_codebook"]
        self._meanings, self._levels = audio["semantic_codebook_size"], audio["acoustic_codebook_size"]
        frequencies = rotary_frequencies(params["rope_theta"], params["head_dim"])
        layout = replace(layout_of(params, params["n_layers"]), frequencies=frequencies, interleaved=True)
        self._backbone = Transformer(layout, weights, "model")
        self.words = Embedding(weights.take("tok_embeddings.weight"), placement)
        sizes = [size + _SPECIALS for size in (self._meanings, *[self._levels] * self.values)]
        self._codes = CodebookEmbedding(
            weights.take("audio_codebook_embeddings.embeddings.weight"), sizes, placement
        )
        self._head = weights.linear(f"{_FLOW}.semantic_codebook_output")

        flow = audio["acoustic_transformer_args"]
        self._flow = Transformer(layout_of(flow, flow["n_layers"]), weights, _FLOW)
        self._values_in, self._hidden_in, times_in, self._values_out = (
            weights.linear(f"{_FLOW}.{part}")
            for part in ("input_projection", "llm_projection", "time_projection", "acoustic_codebook_output")
        )
        steps = flow.get("n_decoding_steps") or 7
        waves = sinusoidal_embedding(torch.arange(steps) / steps, flow["dim"], cos_first=True)
        self._times = times_in(placement.put(waves))

        self.cache = allocate_kv_cache(layout, placement, options)
        self.prefill_padding = [placement.put(torch.zeros(1, self.width))]
        self.decode_padding = [
            torch.tensor([0]),
            torch.zeros(1, 1 + self.values),
            torch.zeros(1, self.values),
            torch.ones(1),
        ]

    def read(self, attention: CachedAttention, embedded: Tensor) -> Tensor:
        return self._backbone(embedded, attention)

    def step(
        self, attention: CachedAttention, tokens: Tensor, frames: Tensor, noise: Tensor, guidance: Tensor
    ) -> Tensor:
        embedded = torch.where(
            tokens[:, None] == FRAME, self._codes(frames + _SPECIALS), self.words(tokens.clamp(min=0))
        )
        hidden = self._backbone(embedded[:, None], attention)[:, 0]
        # -1: the end.
        meaning = self._head(hidden)[:, 1 : self._meanings + _SPECIALS].argmax(-1, keepdim=True) - 1
        levels = ((self._solved(hidden, noise, guidance).clamp(-1, 1) + 1) / 2 * (self._levels - 1)).round()
        return torch.cat([(meaning < 0) * float(NO_FRAME), meaning.float(), levels], 1)

    def _solved(self, hidden: Tensor, values: Tensor, guidance: Tensor) -> Tensor:
        conditions = append_unconditional(self._hidden_in(hidden))

        def velocity(values: Tensor, step: int) -> Tensor:
            noisy = self._values_in(values.to(hidden.dtype)).repeat(2, 1)
            tokens = torch.stack([noisy, self._times[step].expand_as(noisy), conditions], 1)
            return self._values_out(self._flow(tokens, BidirectionalAttention(tokens))[:, 0].contiguous())

        steps = len(self._times)
        return euler_solve(velocity, values, [1 / steps] * steps, guidance[:, None])

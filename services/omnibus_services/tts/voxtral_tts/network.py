"""A Mistral picks each frame's semantic code, and a small flow generates its acoustic values."""

from dataclasses import replace
from typing import Any

import numpy as np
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
from omnibus_services.engine.runner.model import NO_FRAME, StepOutput
from omnibus_services.engine.runner.speech_engine import FrameModel
from omnibus_services.engine.transformer import Transformer, TransformerConfig, rotary_frequencies

AUDIO_TOKEN = -1  # This takes the place of a token where a position holds a codec frame.
_NUM_SPECIAL_CODES = 2  # Each codebook starts with two special codes: empty and end.
_FLOW = "acoustic_transformer"


def build_transformer_config(sizes: dict[str, Any], layers: int) -> TransformerConfig:
    return TransformerConfig(
        layers,
        sizes["n_heads"],
        sizes["n_kv_heads"],
        sizes["head_dim"],
        sizes.get("norm_eps", 1e-5),
        None,
        max_positions=sizes.get("max_seq_len"),
    )


class VoxtralNetwork(FrameModel):
    def __init__(self, params: dict[str, Any], weights: Weights) -> None:
        audio, placement = params["multimodal"]["audio_model_args"], weights.placement
        self.width: int = params["dim"]
        self.acoustic_dim: int = audio["n_acoustic_codebook"]
        self._semantic_size, self._levels = audio["semantic_codebook_size"], audio["acoustic_codebook_size"]
        frequencies = rotary_frequencies(params["rope_theta"], params["head_dim"])
        transformer_config = replace(
            build_transformer_config(params, params["n_layers"]), frequencies=frequencies, interleaved=True
        )
        self._backbone = Transformer(transformer_config, weights, "model", cached=True)
        self.embed_tokens = Embedding(weights.take("tok_embeddings.weight"), placement)
        sizes = [
            size + _NUM_SPECIAL_CODES for size in (self._semantic_size, *[self._levels] * self.acoustic_dim)
        ]
        self._embed_codes = CodebookEmbedding(
            weights.take("audio_codebook_embeddings.embeddings.weight"), sizes, placement
        )
        self._head = weights.linear(f"{_FLOW}.semantic_codebook_output")

        flow = audio["acoustic_transformer_args"]
        self._flow = Transformer(build_transformer_config(flow, flow["n_layers"]), weights, _FLOW)
        self._in_proj, self._condition_proj, time_proj, self._out_proj = (
            weights.linear(f"{_FLOW}.{part}")
            for part in ("input_projection", "llm_projection", "time_projection", "acoustic_codebook_output")
        )
        steps = flow.get("n_decoding_steps") or 7
        sinusoids = sinusoidal_embedding(torch.arange(steps) / steps, flow["dim"], cos_first=True)
        self._time_embeddings = time_proj(placement.put(sinusoids))

        self.cache_shape = transformer_config
        self.history_shape = (1, 1 + self.acoustic_dim)
        self.prefill_padding = {"embedded": placement.put(torch.zeros(self.width))}
        self.decode_padding = {
            "tokens": 0,
            "normal": np.zeros(self.acoustic_dim, np.float32),
            "guidance_scale": np.float32(1),
        }

    def read(self, attention: CachedAttention, embedded: Tensor) -> Tensor:
        return self._backbone(embedded, attention)

    def step(
        self,
        attention: CachedAttention,
        history: Tensor,
        tokens: Tensor,
        normal: Tensor,
        guidance_scale: Tensor,
    ) -> StepOutput:
        embedded = torch.where(
            tokens[:, None] == AUDIO_TOKEN,
            self._embed_codes(history[:, 0] + _NUM_SPECIAL_CODES),
            self.embed_tokens(tokens.clamp(min=0)),
        )
        hidden = self._backbone(embedded[:, None], attention)[:, 0]
        # The end code becomes -1.
        semantic = (
            self._head(hidden)[:, 1 : self._semantic_size + _NUM_SPECIAL_CODES].argmax(-1, keepdim=True) - 1
        )
        levels = (
            (self._solve_flow(hidden, normal, guidance_scale).clamp(-1, 1) + 1) / 2 * (self._levels - 1)
        ).round()
        return StepOutput(torch.cat([semantic, levels], 1), hidden, (semantic[:, 0] < 0) * NO_FRAME)

    def _solve_flow(self, hidden: Tensor, noise: Tensor, guidance_scale: Tensor) -> Tensor:
        conditions = append_unconditional(self._condition_proj(hidden))

        def velocity(values: Tensor, step: int) -> Tensor:
            noisy = self._in_proj(values.to(hidden.dtype)).repeat(2, 1)
            tokens = torch.stack([noisy, self._time_embeddings[step].expand_as(noisy), conditions], 1)
            return self._out_proj(self._flow(tokens, BidirectionalAttention(tokens))[:, 0].contiguous())

        steps = len(self._time_embeddings)
        return euler_solve(velocity, noise, [1 / steps] * steps, guidance_scale[:, None])

"""Implements a Qwen2 over text and latent patches.

A flow makes each patch from its hidden state and recent latents.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Qwen2Config

from omnibus.errors import SetupError
from omnibus_services.engine.diffusion.flow_matching import euler_solve
from omnibus_services.engine.diffusion.guidance import append_unconditional
from omnibus_services.engine.diffusion.time_embedding import embed_times
from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.attention import BidirectionalAttention
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.model import LAST_FRAME, StepOutput
from omnibus_services.engine.runner.speech_engine import FrameModel
from omnibus_services.engine.transformer import Transformer, TransformerConfig, rotary_frequencies

AUDIO_TOKEN = -1  # This takes the place of a token where a position holds a patch.
_FLOW, _AGGREGATOR = "flowloss.cfm.model", "linear_proj_audio"
_TIMES = torch.tensor([0, 2, 4, 6, 8, 12, 16, 20, 24, 28, 32]) / 32
FLOW_STEPS = len(_TIMES) - 1
_KEY_RENAMES = {
    r"\.blocks\.": ".layers.",
    r"\.norm1\.": ".input_layernorm.",
    r"\.norm2\.": ".post_attention_layernorm.",
    r"\.attn\.to_(\w)(ut\.0)?\.": r".self_attn.\1_proj.",
    r"\.ff\.0\.0\.": ".up_proj.",
    r"\.ff\.2\.": ".down_proj.",
    r"\.final_layer\.norm_final\.": ".norm.",
}


class MingNetwork(FrameModel):
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        weights.rename(_KEY_RENAMES)
        flow, self._placement = config["ditar_config"], weights.placement
        self.patch_size: int = flow["patch_size"]
        if self.patch_size == 1:
            raise SetupError("A Ming whose patches have one latent is not served.")
        self.latent_dim: int = config["audio_tokenizer_config"]["enc_kwargs"]["latent_dim"]
        self._flow_context: int = flow.get("history_patch_size", self.patch_size)  # latents
        self.history_shape = (-(-self._flow_context // self.patch_size), self.patch_size * self.latent_dim)
        self.backbone = Backbone(Qwen2Config(**config["llm_config"]), weights, "model.model")
        self.speaker_proj, self._stop_head = weights.linear("spk_head"), weights.linear("stop_head")
        self._cls_token = weights.put(f"{_AGGREGATOR}.word_embedder.weight")
        self._aggregator = _LatentTransformer(config["aggregator_config"], weights, _AGGREGATOR)
        self._flow = _LatentTransformer(flow, weights, _FLOW)
        self._condition_proj = weights.linear(f"{_FLOW}.c_embedder.cond_embedder")
        times = 1 - torch.cos(math.pi / 2 * _TIMES)
        self._step_sizes: list[float] = times.diff().tolist()
        self._time_embeddings = embed_times(
            weights, f"{_FLOW}.t_embedder.time_mlp.0", f"{_FLOW}.t_embedder.time_mlp.2", times[:-1]
        )
        weights.skip("model.lm_head.", f"{_FLOW}.rotary_embed.", f"{_AGGREGATOR}.rotary_embed.")

        self.cache_shape = self.backbone.config
        self.prefill_padding = {
            "embedded": self._placement.put(torch.zeros(config["llm_config"]["hidden_size"]))
        }
        self.decode_padding = {
            "tokens": 0,
            # The reference implementation draws its noise in this shape.
            "normal": np.zeros((self.latent_dim, self.patch_size), np.float32),
            "cfg": np.float32(1),
            "may_end": False,
        }

    def embed_patches(self, patches: Tensor) -> Tensor:
        latents = self._aggregator.in_proj(self._placement.put(patches).contiguous())
        return self._aggregator(
            torch.cat([self._cls_token.expand(len(latents), 1, -1), latents], 1), slice(1)
        )[:, 0]

    def read(self, attention: CachedAttention, embedded: Tensor) -> Tensor:
        return self.backbone(embedded, attention)

    def step(
        self,
        attention: CachedAttention,
        history: Tensor,
        tokens: Tensor,
        normal: Tensor,
        cfg: Tensor,
        may_end: Tensor,
    ) -> StepOutput:
        latents = history.view(len(history), -1, self.latent_dim)[:, -self._flow_context :].contiguous()
        patches = self.embed_patches(latents[:, -self.patch_size :])
        text = self.backbone.embed(tokens.clamp(min=0))
        hidden = self.backbone(torch.where(tokens[:, None] == AUDIO_TOKEN, patches, text)[:, None], attention)
        patch = self._solve_flow(hidden, latents, normal.mT.contiguous(), cfg[:, None, None])
        return StepOutput(
            patch.flatten(1), hidden, self._stop_head(hidden)[:, 0].argmax(-1) * may_end * LAST_FRAME
        )

    def _solve_flow(self, hidden: Tensor, history: Tensor, noise: Tensor, cfg: Tensor) -> Tensor:
        conditions = self._condition_proj(append_unconditional(hidden))
        history = self._flow.in_proj(history.to(hidden.dtype)).repeat(2, 1, 1)

        def velocity(latents: Tensor, step: int) -> Tensor:
            noisy = self._flow.in_proj(latents.to(hidden.dtype)).repeat(2, 1, 1)
            tokens = torch.cat([conditions + self._time_embeddings[step], history, noisy], 1)
            return self._flow(tokens, slice(-self.patch_size, None))

        # The reference implementation's `cfg` is 0 for no guidance, where a guidance scale is 1.
        return euler_solve(velocity, noise, self._step_sizes, 1 + cfg)


class _LatentTransformer:
    """This is a bidirectional transformer over a few latents."""

    def __init__(self, sizes: dict[str, Any], weights: Weights, name: str) -> None:
        heads, head_dim = sizes["num_heads"], sizes["hidden_size"] // sizes["num_heads"]
        frequencies = rotary_frequencies(10_000, head_dim)
        transformer_config = TransformerConfig(
            sizes["depth"], heads, heads, head_dim, 1e-6, frequencies, interleaved=True, activation="gelu_new"
        )
        self.in_proj = weights.linear(f"{name}.x_embedder")
        self._out_proj = weights.linear(f"{name}.final_layer.linear")
        self._layers = Transformer(transformer_config, weights, name)

    def __call__(self, tokens: Tensor, output_positions: slice) -> Tensor:
        return self._out_proj(
            self._layers(tokens, BidirectionalAttention(tokens))[:, output_positions].contiguous()
        )

"""Implements a Qwen2 over text and latent patches.

A flow makes each patch from its hidden state and recent latents.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu
from transformers import Qwen2Config

from omnibus_services.engine.diffusion.flow_matching import euler_solve
from omnibus_services.engine.diffusion.guidance import append_unconditional
from omnibus_services.engine.diffusion.time_embedding import embed_times
from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.attention import BidirectionalAttention
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import LAST_FRAME, FrameModel
from omnibus_services.engine.transformer import Transformer, TransformerConfig, rotary_frequencies
from omnibus_services.tts.frame_cache import allocate_kv_cache
from omnibus_services.tts.frame_options import FrameOptions

AUDIO_TOKEN = -1  # This takes the place of a token where a position holds a patch.
_FLOW, _AGGREGATOR = "flowloss.cfm.model", "linear_proj_audio"
_TIMES = torch.tensor([0, 2, 4, 6, 8, 12, 16, 20, 24, 28, 32]) / 32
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
    def __init__(self, config: dict[str, Any], weights: Weights, options: FrameOptions) -> None:
        weights.rename(_KEY_RENAMES)
        flow, self._placement = config["ditar_config"], weights.placement
        self.patch_size: int = flow["patch_size"]
        self.history_shape: tuple[int, int] = (
            flow.get("history_patch_size", self.patch_size),
            config["audio_tokenizer_config"]["enc_kwargs"]["latent_dim"],
        )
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

        self.cache = allocate_kv_cache(self.backbone.config, self._placement, options)
        history = torch.zeros(1, *self.history_shape)
        self.prefill_padding = [self._placement.put(torch.zeros(1, config["llm_config"]["hidden_size"]))]
        self.decode_padding = [
            torch.tensor([0]),
            history,
            history[:, : self.patch_size],
            torch.ones(1),
            torch.tensor([False]),
        ]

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
        tokens: Tensor,
        history: Tensor,
        noise: Tensor,
        cfg: Tensor,
        may_end: Tensor,
    ) -> Tensor:
        patches = self.embed_patches(history[:, -self.patch_size :])
        text = self.backbone.embed(tokens.clamp(min=0))
        hidden = self.backbone(torch.where(tokens[:, None] == AUDIO_TOKEN, patches, text)[:, None], attention)
        finish_flag = self._stop_head(hidden).argmax(-1) * may_end[:, None] * LAST_FRAME
        return torch.cat(
            [finish_flag.float(), self._solve_flow(hidden, history, noise, cfg[:, None, None]).flatten(1)], 1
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
        frequencies, activation = rotary_frequencies(10_000, head_dim), partial(gelu, approximate="tanh")
        transformer_config = TransformerConfig(
            sizes["depth"], heads, heads, head_dim, 1e-6, frequencies, interleaved=True, activation=activation
        )
        self.in_proj = weights.linear(f"{name}.x_embedder")
        self._out_proj = weights.linear(f"{name}.final_layer.linear")
        self._layers = Transformer(transformer_config, weights, name)

    def __call__(self, tokens: Tensor, output_positions: slice) -> Tensor:
        return self._out_proj(
            self._layers(tokens, BidirectionalAttention(tokens))[:, output_positions].contiguous()
        )

"""A Qwen2 reads text and patches of latents. A flow makes the next from its state and the last few."""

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

PATCH = -1  # in place of a token
_FLOW, _SUMMARY = "flowloss.cfm.model", "linear_proj_audio"
_TIMES = torch.tensor([0, 2, 4, 6, 8, 12, 16, 20, 24, 28, 32]) / 32
_NAMES = {
    r"\.blocks\.": ".layers.",
    r"\.norm1\.": ".input_layernorm.",
    r"\.norm2\.": ".post_attention_layernorm.",
    r"\.attn\.to_(\w)(ut\.0)?\.": r".self_attn.\1_proj.",
    r"\.ff\.0\.0\.": ".up_proj.",
    r"\.ff\.2\.": ".down_proj.",
    r"\.final_layer\.norm_final\.": ".norm.",
}


class Network(FrameModel):
    def __init__(self, config: dict[str, Any], weights: Weights, options: FrameOptions) -> None:
        weights.rename(_NAMES)
        flow, self._placement = config["ditar_config"], weights.placement
        self.patch: int = flow["patch_size"]
        self.past_shape: tuple[int, int] = (
            flow.get("history_patch_size", self.patch),
            config["audio_tokenizer_config"]["enc_kwargs"]["latent_dim"],
        )
        self.backbone = Backbone(Qwen2Config(**config["llm_config"]), weights, "model.model")
        self.speaker_in, self._stop = weights.linear("spk_head"), weights.linear("stop_head")
        self._summary_token = weights.put(f"{_SUMMARY}.word_embedder.weight")
        self._summary, self._flow = (
            _Stack(config["aggregator_config"], weights, _SUMMARY),
            _Stack(flow, weights, _FLOW),
        )
        self._hidden_in = weights.linear(f"{_FLOW}.c_embedder.cond_embedder")
        times = 1 - torch.cos(math.pi / 2 * _TIMES)
        self._strides: list[float] = times.diff().tolist()
        self._times = embed_times(
            weights, f"{_FLOW}.t_embedder.time_mlp.0", f"{_FLOW}.t_embedder.time_mlp.2", times[:-1]
        )
        weights.skip("model.lm_head.", f"{_FLOW}.rotary_embed.", f"{_SUMMARY}.rotary_embed.")

        self.cache = allocate_kv_cache(self.backbone.config, self._placement, options)
        past = torch.zeros(1, *self.past_shape)
        self.prefill_padding = [self._placement.put(torch.zeros(1, config["llm_config"]["hidden_size"]))]
        self.decode_padding = [
            torch.tensor([0]),
            past,
            past[:, : self.patch],
            torch.ones(1),
            torch.tensor([False]),
        ]

    def embed_patches(self, patches: Tensor) -> Tensor:
        latents = self._summary.into(self._placement.put(patches).contiguous())
        return self._summary(
            torch.cat([self._summary_token.expand(len(latents), 1, -1), latents], 1), slice(1)
        )[:, 0]

    def read(self, attention: CachedAttention, embedded: Tensor) -> Tensor:
        return self.backbone(embedded, attention)

    def step(
        self,
        attention: CachedAttention,
        tokens: Tensor,
        past: Tensor,
        noise: Tensor,
        guidance: Tensor,
        may_end: Tensor,
    ) -> Tensor:
        patches, words = self.embed_patches(past[:, -self.patch :]), self.backbone.embed(tokens.clamp(min=0))
        hidden = self.backbone(torch.where(tokens[:, None] == PATCH, patches, words)[:, None], attention)
        ends = self._stop(hidden).argmax(-1) * may_end[:, None] * LAST_FRAME
        return torch.cat(
            [ends.float(), self._solved(hidden, past, noise, guidance[:, None, None]).flatten(1)], 1
        )

    def _solved(self, hidden: Tensor, past: Tensor, patch: Tensor, guidance: Tensor) -> Tensor:
        conditions = self._hidden_in(append_unconditional(hidden))
        past = self._flow.into(past.to(hidden.dtype)).repeat(2, 1, 1)

        def velocity(patch: Tensor, step: int) -> Tensor:
            noisy = self._flow.into(patch.to(hidden.dtype)).repeat(2, 1, 1)
            tokens = torch.cat([conditions + self._times[step], past, noisy], 1)
            return self._flow(tokens, slice(-self.patch, None))

        # The makers' `cfg` is 0 for no guidance, where a guidance scale is 1.
        return euler_solve(velocity, patch, self._strides, 1 + guidance)


class _Stack:
    """A transformer over a few latents, which all see each other."""

    def __init__(self, sizes: dict[str, Any], weights: Weights, name: str) -> None:
        heads, size = sizes["num_heads"], sizes["hidden_size"] // sizes["num_heads"]
        frequencies, activation = rotary_frequencies(10_000, size), partial(gelu, approximate="tanh")
        layout = TransformerConfig(
            sizes["depth"], heads, heads, size, 1e-6, frequencies, interleaved=True, activation=activation
        )
        self.into, self._out_of = (
            weights.linear(f"{name}.x_embedder"),
            weights.linear(f"{name}.final_layer.linear"),
        )
        self._layers = Transformer(layout, weights, name)

    def __call__(self, tokens: Tensor, wanted: slice) -> Tensor:
        return self._out_of(self._layers(tokens, BidirectionalAttention(tokens))[:, wanted].contiguous())

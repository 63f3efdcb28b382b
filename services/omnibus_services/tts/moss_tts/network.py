"""Implements a Qwen3 whose positions are a token and one code for each codebook, with either of its two
heads.
"""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from transformers import Qwen3Config
from transformers.activations import ACT2FN

from omnibus_services.engine.codec.streaming import CodecFrame
from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.attention import DepthCache
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.codebooks import CodebookEmbedding
from omnibus_services.engine.layers.delay_pattern import (
    FREE,
    apply_delay_pattern,
    forced_codes,
    revert_delay_pattern,
)
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import LAST_FRAME, NO_FRAME, FrameModel
from omnibus_services.engine.sampling import Sampler
from omnibus_services.engine.transformer import Transformer, TransformerConfig, rotary_frequencies
from omnibus_services.tts.frame_cache import allocate_kv_cache
from omnibus_services.tts.frame_options import FrameOptions

_LOCAL_KEY_RENAMES = {
    r"\.h\.": ".layers.",
    r"\.ln_1\.": ".input_layernorm.",
    r"\.ln_2\.": ".post_attention_layernorm.",
    r"\.ln_f\.": ".norm.",
    r"\.attn\.c_attn\.": ".self_attn.qkv_proj.",
    r"\.attn\.c_proj\.": ".self_attn.o_proj.",
    r"\.fc_in\.": ".up_proj.",
    r"\.fc_out\.": ".down_proj.",
}


class MossNetwork(FrameModel):
    """Each decode step also samples whether to stop, with the first row of `params_rows`.

    The other rows are for the codebooks.
    """

    stop_temperature: float

    def __init__(
        self,
        config: dict[str, Any],
        backbone: Backbone,
        embeddings: list[Tensor],
        weights: Weights,
        options: FrameOptions,
    ) -> None:
        self.num_codebooks, self.pad_code = len(embeddings), config["audio_vocab_size"]
        self._backbone = backbone
        self._embed_codes = CodebookEmbedding.concatenate(embeddings, weights.placement)
        self._sampler = Sampler(weights.placement)
        self.cache = allocate_kv_cache(backbone.config, weights.placement, options)
        self.prefill_padding = [torch.tensor([0]), torch.zeros(1, self.num_codebooks, dtype=torch.long)]
        self.decode_padding = [
            torch.zeros(1, 1 + self.num_codebooks, Sampler.NUM_PARAMS),
            *self.prefill_padding,
        ]

    def read(self, attention: CachedAttention, tokens: Tensor, rows: Tensor) -> Tensor:
        return self._backbone(self._backbone.embed(tokens) + self._embed_codes(rows), attention)

    @abstractmethod
    def step_inputs(self, rows: list[CodecFrame], start: int) -> tuple[NDArray[Any], ...]:
        """Return the inputs of `step` after `params_rows`. `start` is the token that opens the speech."""

    def rows_of(self, frames: NDArray[Any]) -> NDArray[Any]:
        return frames

    def frames_of(self, rows: list[CodecFrame]) -> list[CodecFrame]:
        return rows[-1:]


class MossDelayNetwork(MossNetwork):
    """Each output row is a flag that says whether the speech has ended, followed by the codes."""

    stop_temperature = 1.5

    def __init__(self, config: dict[str, Any], weights: Weights, options: FrameOptions) -> None:
        codebooks = range(config["n_vq"])
        backbone = Backbone(Qwen3Config(**config["language_config"]), weights, "language_model")
        super().__init__(
            config, backbone, [weights.take(f"emb_ext.{n}.weight") for n in codebooks], weights, options
        )
        self._gen_token, self._delay_token = audio_tokens = [
            config[f"audio_assistant_{kind}_slot_token_id"] for kind in ("gen", "delay")
        ]
        self._stop_head = linear(weights.take("lm_heads.0.weight")[audio_tokens], None, weights.placement)
        self._head = linear(
            torch.cat([weights.take(f"lm_heads.{n + 1}.weight")[: self.pad_code] for n in codebooks]),
            None,
            weights.placement,
        )
        self.decode_padding += [self.prefill_padding[1], torch.tensor([False])]

    def step(
        self,
        attention: CachedAttention,
        params_rows: Tensor,
        tokens: Tensor,
        rows: Tensor,
        forced: Tensor,
        is_last: Tensor,
    ) -> Tensor:
        hidden = self.read(attention, tokens[:, None], rows[:, None])[:, 0]
        chooses_end = self._sampler.sample(self._stop_head(hidden), params_rows[:, 0]).bool()
        ended = (tokens == self._delay_token) | (chooses_end & (tokens == self._gen_token))
        codes = self._sampler.sample(
            self._head(hidden).view(-1, self.pad_code), params_rows[:, 1:].flatten(0, 1)
        ).view_as(forced)
        # Adding 0 * hidden exposes a NaN, which sampling would hide.
        finish_flag = is_last * LAST_FRAME + 0 * hidden[:, 0].float()
        codes = torch.where(forced == FREE, codes, forced)
        return torch.cat([torch.stack([finish_flag, ended.float()], 1), codes.float()], 1)

    def step_inputs(self, rows: list[CodecFrame], start: int) -> tuple[NDArray[Any], ...]:
        step, steps_since_end = len(rows), int(sum(row[0] for row in rows[-self.num_codebooks :]))
        token, row = (
            (self._delay_token if steps_since_end else self._gen_token, rows[-1][1:])
            if rows
            else (start, [self.pad_code] * self.num_codebooks)
        )
        length = step - steps_since_end + 1 if steps_since_end else np.inf
        forced = forced_codes(step, length, self.num_codebooks, self.pad_code, self.pad_code)
        is_last = steps_since_end == self.num_codebooks - 1
        return np.array(token), np.array(row, np.int64), forced, np.array(is_last)

    def rows_of(self, frames: NDArray[Any]) -> NDArray[Any]:
        return apply_delay_pattern(frames, self.pad_code, self.pad_code)

    def frames_of(self, rows: list[CodecFrame]) -> list[CodecFrame]:
        return revert_delay_pattern(rows, self.num_codebooks)


class MossLocalNetwork(MossNetwork):
    stop_temperature = 1.0

    def __init__(self, config: dict[str, Any], weights: Weights, options: FrameOptions) -> None:
        weights.rename(_LOCAL_KEY_RENAMES)
        codebooks, local = range(config["n_vq"]), config["gpt2_config"]
        backbone = Backbone(Qwen3Config(**config["qwen3_config"]), weights, "transformer")
        # The pad code's embedding is zero.
        embeddings = [pad(weights.take(f"audio_embeddings.{n}.weight"), (0, 0, 0, 1)) for n in codebooks]
        super().__init__(config, backbone, embeddings, weights, options)
        self._gen_token: int = config["audio_assistant_slot_token_id"]
        self._stop_head = weights.linear("local_text_lm_head")
        # A head is tied to its codebook's embedding, so the checkpoint may hold only one of the two.
        heads = [(f"audio_lm_heads.{n}", f"audio_embeddings.{n}") for n in codebooks]
        self._heads = [weights.linear(own if f"{own}.weight" in weights else tied) for own, tied in heads]
        num_heads, head_dim = local["n_head"], local["n_embd"] // local["n_head"]
        frequencies = rotary_frequencies(local["rope_base"], head_dim)
        activation = ACT2FN[local["activation_function"]]
        layers = weights.count("local_transformer.layers")
        transformer_config = TransformerConfig(
            layers,
            num_heads,
            num_heads,
            head_dim,
            local["layer_norm_epsilon"],
            frequencies,
            interleaved=True,
            activation=activation,
        )
        self._local = Transformer(transformer_config, weights, "local_transformer")
        weights.skip("text_lm_head.")

    def step(self, attention: CachedAttention, params_rows: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        depth_cache, codes = DepthCache(tokens.device, self.num_codebooks), []
        hidden = self.read(attention, tokens[:, None], rows[:, None])
        hidden = self._local(hidden, depth_cache.advance(1))[:, 0]
        ends = self._sampler.sample(self._stop_head(hidden), params_rows[:, 0]) * (tokens == self._gen_token)
        for codebook, head in enumerate(self._heads):
            codes.append(self._sampler.sample(head(hidden), params_rows[:, 1 + codebook]))
            if codebook + 1 < self.num_codebooks:
                hidden = self._local(
                    self._embed_codes.embed_one(codebook, codes[-1])[:, None], depth_cache.advance(1)
                )[:, 0]
        # Adding 0 * hidden exposes a NaN, which sampling would hide.
        finish_flag = ends * NO_FRAME + 0 * hidden[:, 0].float()
        return torch.stack([finish_flag, *(code.float() for code in codes)], 1)

    def step_inputs(self, rows: list[CodecFrame], start: int) -> tuple[NDArray[Any], ...]:
        token, row = (self._gen_token, rows[-1]) if rows else (start, [self.pad_code] * self.num_codebooks)
        return np.array(token), np.array(row, np.int64)

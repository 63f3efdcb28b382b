"""A Qwen3 whose positions are a token and a code of each book, and the two heads that it comes with."""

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

_LOCAL_NAMES = {
    r"\.h\.": ".layers.",
    r"\.ln_1\.": ".input_layernorm.",
    r"\.ln_2\.": ".post_attention_layernorm.",
    r"\.ln_f\.": ".norm.",
    r"\.attn\.c_attn\.": ".self_attn.qkv_proj.",
    r"\.attn\.c_proj\.": ".self_attn.o_proj.",
    r"\.fc_in\.": ".up_proj.",
    r"\.fc_out\.": ".down_proj.",
}


class Network(FrameModel):
    """Each step also chooses whether to end. `settings` has a row for that, and one for each book."""

    ending_temperature: float

    def __init__(
        self,
        config: dict[str, Any],
        backbone: Backbone,
        tables: list[Tensor],
        weights: Weights,
        options: FrameOptions,
    ) -> None:
        self.num_codebooks, self.blank = len(tables), config["audio_vocab_size"]
        self._backbone, self._codes = backbone, CodebookEmbedding.concatenate(tables, weights.placement)
        self._sampler = Sampler(weights.placement)
        self.cache = allocate_kv_cache(backbone.config, weights.placement, options)
        self.prefill_padding = [torch.tensor([0]), torch.zeros(1, self.num_codebooks, dtype=torch.long)]
        self.decode_padding = [
            torch.zeros(1, 1 + self.num_codebooks, Sampler.NUM_PARAMS),
            *self.prefill_padding,
        ]

    def read(self, attention: CachedAttention, tokens: Tensor, rows: Tensor) -> Tensor:
        return self._backbone(self._backbone.embed(tokens) + self._codes(rows), attention)

    @abstractmethod
    def fed(self, rows: list[CodecFrame], start: int) -> tuple[NDArray[Any], ...]:
        """A step's inputs after `settings`. `start` is the token that opens the speech."""

    def rows_of(self, frames: NDArray[Any]) -> NDArray[Any]:
        return frames

    def frames_of(self, rows: list[CodecFrame]) -> list[CodecFrame]:
        return rows[-1:]


class DelayNetwork(Network):
    """A row that it makes is whether the speech has ended, and then the codes."""

    ending_temperature = 1.5

    def __init__(self, config: dict[str, Any], weights: Weights, options: FrameOptions) -> None:
        num_codebooks = range(config["n_vq"])
        backbone = Backbone(Qwen3Config(**config["language_config"]), weights, "language_model")
        super().__init__(
            config, backbone, [weights.take(f"emb_ext.{n}.weight") for n in num_codebooks], weights, options
        )
        self._slots = [config[f"audio_assistant_{kind}_slot_token_id"] for kind in ("gen", "delay")]
        self._ending = linear(weights.take("lm_heads.0.weight")[self._slots], None, weights.placement)
        self._head = linear(
            torch.cat([weights.take(f"lm_heads.{n + 1}.weight")[: self.blank] for n in num_codebooks]),
            None,
            weights.placement,
        )
        self.decode_padding += [self.prefill_padding[1], torch.tensor([False])]

    def step(
        self,
        attention: CachedAttention,
        settings: Tensor,
        tokens: Tensor,
        rows: Tensor,
        fixed: Tensor,
        is_last: Tensor,
    ) -> Tensor:
        hidden = self.read(attention, tokens[:, None], rows[:, None])[:, 0]
        chooses_end = self._sampler.sample(self._ending(hidden), settings[:, 0]).bool()
        ended = (tokens == self._slots[1]) | (chooses_end & (tokens == self._slots[0]))
        codes = self._sampler.sample(
            self._head(hidden).view(-1, self.blank), settings[:, 1:].flatten(0, 1)
        ).view_as(fixed)
        says = is_last * LAST_FRAME + 0 * hidden[:, 0].float()  # a code hides a NaN
        return torch.cat(
            [torch.stack([says, ended.float()], 1), torch.where(fixed == FREE, codes, fixed).float()], 1
        )

    def fed(self, rows: list[CodecFrame], start: int) -> tuple[NDArray[Any], ...]:
        step, ended = len(rows), int(sum(row[0] for row in rows[-self.num_codebooks :]))  # so many steps ago
        token, row = (
            (self._slots[ended > 0], rows[-1][1:]) if rows else (start, [self.blank] * self.num_codebooks)
        )
        fixed = forced_codes(
            step, step - ended + 1 if ended else np.inf, self.num_codebooks, self.blank, self.blank
        )
        return np.array(token), np.array(row, np.int64), fixed, np.array(ended == self.num_codebooks - 1)

    def rows_of(self, frames: NDArray[Any]) -> NDArray[Any]:
        return apply_delay_pattern(frames, self.blank, self.blank)

    def frames_of(self, rows: list[CodecFrame]) -> list[CodecFrame]:
        return revert_delay_pattern(rows, self.num_codebooks)


class LocalNetwork(Network):
    ending_temperature = 1.0

    def __init__(self, config: dict[str, Any], weights: Weights, options: FrameOptions) -> None:
        weights.rename(_LOCAL_NAMES)
        num_codebooks, local = range(config["n_vq"]), config["gpt2_config"]
        backbone = Backbone(Qwen3Config(**config["qwen3_config"]), weights, "transformer")
        # A blank is zeros.
        tables = [pad(weights.take(f"audio_embeddings.{n}.weight"), (0, 0, 0, 1)) for n in num_codebooks]
        super().__init__(config, backbone, tables, weights, options)
        self._slot: int = config["audio_assistant_slot_token_id"]
        self._ending = weights.linear("local_text_lm_head")
        # A head is tied to its book's table, so it may have been saved only once.
        heads = [(f"audio_lm_heads.{n}", f"audio_embeddings.{n}") for n in num_codebooks]
        self._heads = [weights.linear(own if f"{own}.weight" in weights else tied) for own, tied in heads]
        count, size = local["n_head"], local["n_embd"] // local["n_head"]
        frequencies, activation = (
            rotary_frequencies(local["rope_base"], size),
            ACT2FN[local["activation_function"]],
        )
        layers = weights.count("local_transformer.layers")
        layout = TransformerConfig(
            layers,
            count,
            count,
            size,
            local["layer_norm_epsilon"],
            frequencies,
            interleaved=True,
            activation=activation,
        )
        self._local = Transformer(layout, weights, "local_transformer")
        weights.skip("text_lm_head.")

    def step(self, attention: CachedAttention, settings: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        depth_cache, codes = DepthCache(tokens.device, self.num_codebooks), []
        hidden = self._local(self.read(attention, tokens[:, None], rows[:, None]), depth_cache.advance(1))[
            :, 0
        ]
        ends = self._sampler.sample(self._ending(hidden), settings[:, 0]) * (tokens == self._slot)
        for codebook, head in enumerate(self._heads):
            codes.append(self._sampler.sample(head(hidden), settings[:, 1 + codebook]))
            if codebook + 1 < self.num_codebooks:
                hidden = self._local(
                    self._codes.embed_one(codebook, codes[-1])[:, None], depth_cache.advance(1)
                )[:, 0]
        return torch.stack([ends * NO_FRAME + 0 * hidden[:, 0].float(), *(code.float() for code in codes)], 1)

    def fed(self, rows: list[CodecFrame], start: int) -> tuple[NDArray[Any], ...]:
        token, row = (self._slot, rows[-1]) if rows else (start, [self.blank] * self.num_codebooks)
        return np.array(token), np.array(row, np.int64)

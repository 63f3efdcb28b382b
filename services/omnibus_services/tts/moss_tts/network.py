"""Implements an LM whose positions are a token and one code for each codebook, with either of its heads."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from transformers import Qwen3Config

from omnibus_services.engine.codec.decoder import CodecFrame
from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.attention import DepthCache
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.codebooks import CodebookEmbedding
from omnibus_services.engine.layers.delay_pattern import (
    apply_delay_pattern,
    force_codes,
    revert_delay_pattern,
)
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.layers.linear import Linear, linear
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.model import LAST_FRAME, NO_FRAME, StepOutput
from omnibus_services.engine.runner.speech_engine import FrameModel
from omnibus_services.engine.sampling import Sampler, SamplingParams, penalise_recent
from omnibus_services.engine.transformer import (
    Transformer,
    TransformerConfig,
    parse_activation,
    rotary_frequencies,
)

_GPT2_KEY_RENAMES = {
    r"\.h\.": ".layers.",
    r"\.ln_1\.": ".input_layernorm.",
    r"\.ln_2\.": ".post_attention_layernorm.",
    r"\.ln_f\.": ".norm.",
    r"\.attn\.c_attn\.": ".self_attn.qkv_proj.",
    r"\.attn\.c_proj\.": ".self_attn.o_proj.",
    r"\.fc_in\.": ".up_proj.",
    r"\.fc_out\.": ".down_proj.",
}
_PENALTY_STEPS = 2048  # The makers' penalty has no window. This one covers the default context.


class MossNetwork(FrameModel):
    """Each decode step also samples whether to stop, with `stop_params` and the first `uniform`."""

    stop_temperature: float
    gen_token: int  # This is the token of each generated position.

    def __init__(
        self,
        backbone: Transformer,
        embed: Embedding,
        embeddings: list[Tensor],
        pad_code: int,
        placement: Placement,
    ) -> None:
        self.num_codebooks, self.pad_code = len(embeddings), pad_code
        self._backbone, self._embed = backbone, embed
        self._embed_codes = CodebookEmbedding.concatenate(embeddings, placement)
        self._sampler = Sampler(placement)
        self.cache_shape = backbone.config
        self.prefill_padding = {
            "tokens": torch.tensor(0),
            "rows": torch.zeros(self.num_codebooks, dtype=torch.long),
        }
        self.decode_padding = {
            "tokens": 0,
            "stop_params": SamplingParams().as_row(),
            "params": SamplingParams().as_row(),
            "uniform": np.zeros(1 + self.num_codebooks, np.float32),
        }

    def read(self, attention: CachedAttention, tokens: Tensor, rows: Tensor) -> Tensor:
        return self._backbone(self._embed(tokens) + self._embed_codes(rows), attention)

    def rows_of(self, frames: NDArray[Any]) -> NDArray[Any]:
        return frames

    def frames_of(self, rows: list[CodecFrame]) -> list[CodecFrame]:
        return rows[-1:]

    def history_of(self, prompt_rows: NDArray[Any]) -> NDArray[Any]:
        """Return what the first step gets in place of earlier outputs."""
        return prompt_rows[-1:]


class MossDelayNetwork(MossNetwork):
    """Each output row is a flag that says whether the speech has ended, followed by the codes."""

    stop_temperature = 1.5

    def __init__(self, config: dict[str, Any], weights: Weights, penalises: bool) -> None:
        self._penalises = penalises
        codebooks = range(config["n_vq"])
        backbone = Backbone(Qwen3Config(**config["language_config"]), weights, "language_model")
        embeddings = [weights.take(f"emb_ext.{n}.weight") for n in codebooks]
        super().__init__(backbone, backbone.embed, embeddings, config["audio_vocab_size"], weights.placement)
        self.gen_token, self._delay_token = audio_tokens = [
            config[f"audio_assistant_{kind}_slot_token_id"] for kind in ("gen", "delay")
        ]
        self._stop_head = linear(weights.take("lm_heads.0.weight")[audio_tokens], None, weights.placement)
        self._head = linear(
            torch.cat([weights.take(f"lm_heads.{n + 1}.weight")[: self.pad_code] for n in codebooks]),
            None,
            weights.placement,
        )
        self.history_shape = (_PENALTY_STEPS if penalises else self.num_codebooks, 1 + self.num_codebooks)
        self.decode_padding = {**self.decode_padding, "step": 0, "earlier_steps": 0}

    def step(
        self,
        attention: CachedAttention,
        history: Tensor,
        step: Tensor,
        earlier_steps: Tensor,
        tokens: Tensor,
        stop_params: Tensor,
        params: Tensor,
        uniform: Tensor,
    ) -> StepOutput:
        recent = history.long()
        steps_since_end = recent[:, :, 0].sum(1)
        tokens = tokens.masked_fill(steps_since_end > 0, self._delay_token)
        hidden = self.read(attention, tokens[:, None], recent[:, -1:, 1:])[:, 0]
        chooses_end = self._sampler.sample(self._stop_head(hidden), stop_params, uniform[:, 0]).bool()
        ended = (tokens == self._delay_token) | (chooses_end & (tokens == self.gen_token))
        logits = self._head(hidden).view(len(hidden), -1, self.pad_code)
        if self._penalises:  # As in the makers' code, all codebooks but the first share their history.
            first, rest, penalty = (
                recent[:, None, :, 1],
                recent[:, None, :, 2:].flatten(2),
                params[:, None, -1:],
            )
            logits = torch.cat(
                [
                    penalise_recent(logits[:, :1], first, penalty),
                    penalise_recent(logits[:, 1:], rest, penalty),
                ],
                1,
            )
        codes = self._sampler.sample_codebooks(logits, params, uniform[:, 1:])
        # The step that chooses the end still has a code in its first codebook.
        codes = force_codes(codes, earlier_steps + step, steps_since_end, self.pad_code, self.pad_code)
        is_last = steps_since_end == self.num_codebooks - 1
        return StepOutput(torch.cat([ended[:, None], codes], 1), hidden, is_last * LAST_FRAME)

    def rows_of(self, frames: NDArray[Any]) -> NDArray[Any]:
        return apply_delay_pattern(frames, self.pad_code, self.pad_code)

    def frames_of(self, rows: list[CodecFrame]) -> list[CodecFrame]:
        return revert_delay_pattern(rows, self.num_codebooks)

    def history_of(self, prompt_rows: NDArray[Any]) -> NDArray[Any]:
        """The repetition penalty counts the prompt's codes too."""
        history = np.full(self.history_shape, self.pad_code)
        history[:, 0], history[-len(prompt_rows) :, 1:] = False, prompt_rows[-len(history) :]
        return history


class MossDepthNetwork(MossNetwork):
    """A local transformer draws a frame's codes, one after another."""

    stop_temperature = 1.0
    _local: Transformer
    _embed_local: CodebookEmbedding
    _heads: list[Linear]

    def draw_codes(
        self,
        hidden: Tensor,
        depth_cache: DepthCache,
        params: Tensor,
        uniform: Tensor,
        adjust: Callable[[Tensor, int], Tensor] = lambda logits, _: logits,
    ) -> tuple[Tensor, Tensor]:
        """Return the codes and the last hidden state. `hidden`, [rows, 1, width], gives the first code."""
        codes = []
        for codebook, head in enumerate(self._heads):
            logits = adjust(head(hidden), codebook)[:, 0]
            codes.append(self._sampler.sample(logits, params, uniform[:, codebook]))
            if codebook + 1 < self.num_codebooks:
                embedded = self._embed_local.embed_one(codebook, codes[-1])[:, None]
                hidden = self._local(embedded, depth_cache.advance(1))
        return torch.stack(codes, 1), hidden


class MossLocalNetwork(MossDepthNetwork):
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        weights.rename(_GPT2_KEY_RENAMES)
        codebooks = range(config["n_vq"])
        # The pad code's embedding is zero.
        embeddings = [pad(weights.take(f"audio_embeddings.{n}.weight"), (0, 0, 0, 1)) for n in codebooks]
        backbone, text_embedding, self._stop_head = self._load_text_parts(config, weights)
        super().__init__(backbone, text_embedding, embeddings, config["audio_vocab_size"], weights.placement)
        self.gen_token = config["audio_assistant_slot_token_id"]
        # A head is tied to its codebook's embedding, so the checkpoint may hold only one of the two.
        heads = [(f"audio_lm_heads.{n}", f"audio_embeddings.{n}") for n in codebooks]
        self._heads = [weights.linear(own if f"{own}.weight" in weights else tied) for own, tied in heads]
        self._local = load_gpt2(config["gpt2_config"], weights, "local_transformer")
        self._embed_local = self._embed_codes
        weights.skip("text_lm_head.")
        self.history_shape = (1, self.num_codebooks)

    def _load_text_parts(
        self, config: dict[str, Any], weights: Weights
    ) -> tuple[Transformer, Embedding, Linear]:
        """Return the backbone, its embedding of tokens, and the head that chooses to go on or to stop."""
        backbone = Backbone(Qwen3Config(**config["qwen3_config"]), weights, "transformer")
        return backbone, backbone.embed, weights.linear("local_text_lm_head")

    def step(
        self,
        attention: CachedAttention,
        history: Tensor,
        tokens: Tensor,
        stop_params: Tensor,
        params: Tensor,
        uniform: Tensor,
    ) -> StepOutput:
        depth_cache = DepthCache(tokens, self.num_codebooks)
        hidden = self._local(self.read(attention, tokens[:, None], history.long()), depth_cache.advance(1))
        ends = self._sampler.sample(self._stop_head(hidden[:, 0]), stop_params, uniform[:, 0])
        codes, hidden = self.draw_codes(hidden, depth_cache, params, uniform[:, 1:])
        return StepOutput(codes, hidden, ends * (tokens == self.gen_token) * NO_FRAME)


def load_gpt2(config: dict[str, Any], weights: Weights, prefix: str) -> Transformer:
    """Load the makers' form of GPT-2, which has RoPE."""
    heads, head_dim = config["n_head"], config["n_embd"] // config["n_head"]
    transformer_config = TransformerConfig(
        weights.count(f"{prefix}.layers"),
        heads,
        heads,
        head_dim,
        config["layer_norm_epsilon"],
        rotary_frequencies(config["rope_base"], head_dim),
        interleaved=True,
        activation=parse_activation(config["activation_function"]),
    )
    return Transformer(transformer_config, weights, prefix, cached=True)

"""Implements IndexTTS's language model: a GPT-2 that reads a voice and a text, and draws semantic codes."""

from collections.abc import Generator, Mapping
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from omnibus.errors import invalid_field
from omnibus_services.engine.codec.padded_batch import PaddedBatch
from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.attention import BidirectionalAttention
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.layers.norm import load_layer_norm
from omnibus_services.engine.layers.token_lm import TokenLM, TokenLMConfig
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.model import StepOutput
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.engine.transformer import Transformer, TransformerConfig
from omnibus_services.runtime.jobs import Call

_TEXT_START, _TEXT_END = 0, 1
_KEY_RENAMES = {
    r"^gpt\.h\.": "gpt.layers.",
    r"^gpt\.ln_f\.": "gpt.norm.",
    r"\.ln_1\.": ".input_layernorm.",
    r"\.ln_2\.": ".post_attention_layernorm.",
    r"\.attn\.c_attn\.": ".self_attn.qkv_proj.",
    r"\.attn\.c_proj\.": ".self_attn.o_proj.",
    r"\.mlp\.c_fc\.": ".mlp.up_proj.",
    r"\.mlp\.c_proj\.": ".mlp.down_proj.",
}


class IndexGPT(TokenLM):
    """Prompts are embedded on the host. Text and codes each have their own table of positions."""

    def __init__(self, config: Mapping[str, Any], weights: Weights) -> None:
        weights.transpose(r"\.c_(attn|proj|fc)\.weight$")
        weights.rename(_KEY_RENAMES)
        weights.skip("text_head.", "gpt.wte.")  # The first is for training, and the second repeats a table.
        placement, heads, width = weights.placement, config["heads"], config["model_dim"]
        shape = TransformerConfig(
            config["layers"], heads, heads, width // heads, 1e-5, frequencies=None, activation="gelu_new"
        )
        self._start = config["start_mel_token"]
        self._text, self._text_positions, self._codes, self._code_positions = (
            weights.take(f"{kind}_{table}.weight")
            for kind in ("text", "mel")
            for table in ("embedding", "pos_embedding.emb")
        )
        self._languages = weights.take(name) if (name := "lang_embedding.weight") in weights else None
        self._embed_position = Embedding(self._code_positions, placement)
        self._final_norm = load_layer_norm(weights, "final_norm")
        head, bias = weights.pair("mel_head")
        # The repetition penalty acts on every code of a segment.
        lm = TokenLMConfig(
            range(self._start), [config["stop_mel_token"]], penalty_window=len(self._code_positions)
        )
        backbone, embed = Transformer(shape, weights, "gpt"), Embedding(self._codes, placement)
        super().__init__(lm, backbone, embed, head, placement, bias)
        self.width, self._dtype = width, placement.dtype
        self.prefill_padding = {"embedded": torch.zeros(width)}
        self._latent_passes = PaddedBatch(self._run_whole, placement, "Latents")

    def embed_prompt(self, voice: Tensor, tokens: list[int], language: int) -> Tensor:
        """Return the prompt up to the token that starts the codes."""
        # Version 2.5's ranks give these two ids to `!` and `"`, which the model therefore never reads.
        tokens = [_TEXT_START, *(token for token in tokens if token > _TEXT_END), _TEXT_END]
        if len(tokens) > (most := len(self._text_positions)):
            raise invalid_field("input", f"A sentence takes more than {most} tokens. Shorten it.")
        text = self._text[tokens].float() + self._text_positions[: len(tokens)]
        return torch.cat([voice, text if self._languages is None else text + self._languages[language]])

    def continuation(self, prompt: Tensor, params: NDArray[np.float32], limit: int) -> Utterance:
        utterance = self.utterance([self._start], params, limit)
        # The reference implementation holds the prompt's place with code 1, and so penalises that code.
        history = np.array(utterance.history)
        history[-1] = 1
        keys = [sha256(row.tobytes()).digest() for row in prompt.numpy()]
        return replace(utterance, prompt={"embedded": prompt}, keys=keys, history=history)

    def read(self, attention: CachedAttention, embedded: Tensor) -> Tensor:
        return self.backbone(embedded.to(self._dtype), attention)

    def step(
        self, attention: CachedAttention, history: Tensor, step: Tensor, first_token: Tensor, **inputs: Tensor
    ) -> StepOutput:
        # The reference implementation's cached decoding skips position 1.
        positions = (step + (step > 0)).clamp(max=len(self._code_positions) - 1)[:, None]
        embedded = self.embed(self.input_tokens(history, step, first_token)) + self._embed_position(positions)
        hidden = self._final_norm(self.backbone(embedded, attention))
        return self.draw(hidden, self.head(hidden), history, step, **inputs)

    def latents(self, prompt: Tensor, codes: Tensor) -> Generator[Call, Any, Tensor]:
        """Return the state that predicts each code. Unlike decoding, this pass skips no position."""
        positions = torch.arange(len(codes)).clamp(max=len(self._code_positions) - 1)
        spoken = self._codes[[self._start, *codes[:-1].tolist()]].float() + self._code_positions[positions]
        hidden = yield from self._latent_passes(
            len(prompt) + len(codes), embedded=torch.cat([prompt, spoken])
        )
        return hidden[len(prompt) :]

    def _run_whole(self, embedded: Tensor, lengths: Tensor) -> Tensor:
        return self._final_norm(self.backbone(embedded.to(self._dtype), _CausalAttention(embedded))).float()


class _CausalAttention(BidirectionalAttention):
    """Padding follows a row's tokens, so it needs no mask of its own."""

    def attend(self, layer: int, queries: Tensor, new_kv: Tensor, window: int | None = None) -> Tensor:
        keys, values = new_kv.permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(queries.transpose(1, 2), keys, values, is_causal=True)
        return attended.transpose(1, 2).flatten(2)

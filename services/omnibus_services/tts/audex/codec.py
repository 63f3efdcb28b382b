"""Implements the speech decoder: a short look-ahead, and a causal transformer that writes samples."""

import json
import math
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from omnibus_services.engine.codec.conv_state import ConvState, prepend_state
from omnibus_services.engine.codec.full_attention import FullAttentionTransformer
from omnibus_services.engine.kvcache.sizing import bytes_per_token
from omnibus_services.engine.layers.linear import linear as build_linear
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import Transformer, TransformerConfig, rotary_frequencies

_NAMES = {
    r"^module\.": "",
    r"\.transformers\.": ".layers.",
    r"\.att\.c_attn\.": ".self_attn.qkv_proj.",
    r"\.att\.c_proj\.": ".self_attn.o_proj.",
    r"\.att_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.mlp\.fc1\.": ".mlp.up_proj.",
    r"\.mlp\.fc2\.": ".mlp.down_proj.",
    r"\.final_layer_norm\.": ".norm.",
}


class SpeechDecoder:
    frame_width = 1

    def __init__(self, folder: Path, placement: Placement) -> None:
        """This loads the weights. `allocate` follows, once it is known how many streams the memory holds."""
        config, weights = json.loads((folder / "config.json").read_bytes()), Weights(folder, placement)
        weights.rename(_NAMES)
        self._placement = placement
        self.sample_rate, self.frame_samples = config["sample_rate"], config["hop_length"]
        self.lag = config["lookahead_steps"]
        levels = config["codebook_levels"]
        self.num_codes = math.prod(levels)
        self._levels = torch.tensor(levels, device=placement.device)
        self._place_values = self._levels.cumprod(0) // self._levels
        # Two linear layers follow each other, and become one with a few inputs.
        after = weights.put("fc_post_a.weight")
        self._embedding = [
            after @ placement.put(t) for t in weights.pair("audex_speech_token_embedder.project_out")
        ]
        self._taps = weights.put("lookahead_conv.weight")[:, 0]
        self._lookahead_proj = build_linear(weights.take("lookahead_proj.weight")[..., 0], None, placement)
        heads, head_dim = config["heads"], config["hidden_dim"] // config["heads"]
        frequencies = rotary_frequencies(10_000, config["pos_meb_dim"])
        shape = TransformerConfig(
            config["depth"], heads, heads, head_dim, 1e-6, frequencies, interleaved=True
        )
        self._transformer = Transformer(shape, weights, "backbone")
        self._head = weights.linear("head.proj")
        weights.check_all_taken("wav_proj.weight")  # Only training uses this.
        self.frame_bytes = bytes_per_token(shape, placement)

    def allocate(self, slots: int, max_frames: int) -> None:
        self.conv_state = ConvState(self._placement, slots)
        self._waiting = self.conv_state.add_buffer(self.lag, len(self._taps))
        self._backbone = FullAttentionTransformer(self._transformer, self._placement, slots, max_frames)

    def decode(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        # A code's digits are those of finite scalar quantisation. Zeros follow the end of a stream.
        digits = frames.nan_to_num().long() // self._place_values % self._levels
        embedded = linear(digits * (2 / (self._levels - 1)) - 1, *self._embedding) * ~frames.isnan()
        whole = prepend_state(self._waiting, slots, embedded)
        ahead = (whole.unfold(1, self.lag + 1, 1) * self._taps).sum(-1)
        hidden = whole[:, : frames.shape[1]] + self._lookahead_proj(silu(ahead))
        return self._head(self._backbone(hidden, slots, starts - self.lag)).tanh().flatten(1)

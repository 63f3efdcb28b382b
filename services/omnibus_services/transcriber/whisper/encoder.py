"""Runs Whisper's encoder, up to the keys and values that the decoder's cross-attention reads."""

from torch import Tensor
from torch.nn.functional import conv1d, gelu, scaled_dot_product_attention

from omnibus.errors import OmnibusError
from omnibus_services.engine.layers.norm import load_layer_norm
from omnibus_services.engine.loading.onnx_session import RunOptions
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.transcriber.whisper.config import ModelConfig


class Encoder:
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self._placement, self._decoder_heads = weights.placement, config.decoder_attention_heads
        self._conv1, self._conv2 = (
            (weights.put(f"encoder.{name}.weight"), weights.put(f"encoder.{name}.bias"))
            for name in ("conv1", "conv2")
        )
        self._positions = weights.put("encoder.embed_positions.weight")
        self._layers = [
            _EncoderLayer(weights, f"encoder.layers.{index}", config.encoder_attention_heads)
            for index in range(config.encoder_layers)
        ]
        self._norm = load_layer_norm(weights, "encoder.layer_norm")
        self._cross_kv_projs = [
            weights.linear(*(f"decoder.layers.{index}.encoder_attn.{part}_proj" for part in "kv"))
            for index in range(config.decoder_layers)
        ]

    def __call__(self, spectrogram: Tensor, options: RunOptions | None = None) -> list[Tensor]:
        """Turn [mels, 2 * frames] into each decoder layer's [2, heads, frames, head_dim]."""
        hidden = gelu(conv1d(self._placement.put(spectrogram), *self._conv1, padding=1))
        hidden = gelu(conv1d(hidden, *self._conv2, stride=2, padding=1)).T
        hidden = self._positions[: len(hidden)] + hidden
        for layer in self._layers:
            if options and options.terminate:
                raise OmnibusError("cancelled", "The request was cancelled.")
            hidden = layer(hidden)
        hidden, shape = self._norm(hidden), (len(hidden), 2, self._decoder_heads, -1)
        return [project(hidden).view(shape).permute(1, 2, 0, 3) for project in self._cross_kv_projs]


class _EncoderLayer:
    def __init__(self, weights: Weights, name: str, num_heads: int) -> None:
        self._num_heads = num_heads
        self._attention_norm = load_layer_norm(weights, f"{name}.self_attn_layer_norm")
        self._qkv_proj = weights.linear(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self._out_proj = weights.linear(f"{name}.self_attn.out_proj")
        self._mlp_norm = load_layer_norm(weights, f"{name}.final_layer_norm")
        self._fc1, self._fc2 = weights.linear(f"{name}.fc1"), weights.linear(f"{name}.fc2")

    def __call__(self, hidden: Tensor) -> Tensor:
        qkv = self._qkv_proj(self._attention_norm(hidden)).view(1, len(hidden), 3, self._num_heads, -1)
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(queries, keys, values)
        hidden = self._out_proj(attended[0].transpose(0, 1).flatten(1)).add_(hidden)
        return self._fc2(gelu(self._fc1(self._mlp_norm(hidden)))).add_(hidden)

"""Runs a causal transformer as one onnxruntime graph, which reads and writes the KV cache in place."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from onnxruntime import IOBinding, OrtValue
from torch import Tensor

from omnibus_services.engine.cpu.transformer_graph import TransformerGraph
from omnibus_services.engine.kvcache.layout import ContiguousBackend, CrossMemory, Span
from omnibus_services.engine.loading.weights import Weights

if TYPE_CHECKING:
    from omnibus_services.engine.transformer import TransformerConfig

Feeds = dict[str, NDArray[Any]]


def can_quantize(config: "TransformerConfig", weights: Weights) -> bool:
    """Experts and dual FFNs choose their weights in Python, and ranks exchange their sums there."""
    is_plain = not (config.routing or config.dual_ffn_prefix or weights.placement.group.size > 1)
    return weights.placement.quantized and is_plain and config.head_dim % 16 == 0  # onnxruntime needs this.


class QuantizedTransformer:
    def __init__(self, config: "TransformerConfig", weights: Weights, prefix: str, first_layer: int) -> None:
        self._config, self._layers = config, slice(first_layer, first_layer + config.num_layers)
        written = TransformerGraph(config, weights, prefix)
        self._outputs = [written.output, *written.cross_queries]
        self._session = written.graph.open([*self._outputs, *written.caches])
        self._rotary_tables: Feeds = {}
        # Binding every layer's cache anew would cost a small model a tenth of its step.
        self._bindings: LRUCache[object, IOBinding] = LRUCache(64)

    def __call__(self, hidden: Tensor, attention: ContiguousBackend, memory: CrossMemory | None) -> Tensor:
        """A decode step is one run. Prompts take a run each, since attention pads them to one length."""
        spans, pool, tokens = attention.spans, attention.pool(self._config), hidden.flatten(0, 1)
        groups = (
            [[part] for span in spans for part in _cut(span, memory)] if attention.is_prefill else [spans]
        )
        parts = torch.split(tokens, [sum(span.stop - span.start for span in group) for group in groups])
        runs = [
            self._run(part, group, pool, memory, attention.is_prefill)
            for part, group in zip(parts, groups, strict=True)
        ]
        output, *queries = runs[0] if len(runs) == 1 else map(torch.cat, zip(*runs, strict=True))
        if memory and memory.queries is not None:
            memory.queries += [each.view(*hidden.shape[:2], -1, self._config.head_dim) for each in queries]
        return output.view_as(hidden)

    def _run(
        self,
        tokens: Tensor,
        spans: Sequence[Span],
        pool: Tensor,
        memory: CrossMemory | None,
        is_prefill: bool,
    ) -> list[Tensor]:
        # Attention rounds a lone query differently, and quantizing would magnify that. With a spare token
        # after each span, a position's result is the same in a decode step and in any chunk of a prefill.
        count = len(tokens) // len(spans)
        stops = [span.stop + 1 for span in spans]
        pages, feeds = _lay_out("self", [span.pages[0] for span in spans], stops, count, count + 1)
        feeds["new_tokens"] = np.where(feeds["self_last"] > 0, count + 1, 0).astype(np.int32)
        feeds["hidden"] = tokens.contiguous().numpy()
        caches = {"": pool[self._layers, pages]}
        if memory:
            lengths = memory.lengths[own := [span.slot for span in spans]].tolist()
            slots, cross = _lay_out("cross", own, lengths, count, min(count + is_prefill, *lengths))
            feeds |= cross
            feeds["no_tokens"] = np.empty(
                (len(cross["cross_last"]), 0, pool[0, 0, 0, :, 0].numel()), np.float32
            )
            caches["cross_"] = memory.kv[:, slots]
        binding = self._bind(caches)
        for name, value in feeds.items():
            binding.bind_cpu_input(name, value)
        for name, value in self._rotation(pool.shape[4]).items():
            binding.bind_cpu_input(name, value)
        results = [torch.empty(tokens.shape)]
        results += [
            torch.empty(len(tokens), self._config.num_heads * pool.shape[5]) for _ in self._outputs[1:]
        ]
        for name, result in zip(self._outputs, results, strict=True):
            binding.bind_ortvalue_output(name, OrtValue.ortvalue_from_numpy(result.numpy()))
        self._session.run_with_iobinding(binding)
        return results

    def _bind(self, caches: dict[str, Tensor]) -> IOBinding:
        """Each cache is [layers, pages, 2, num_kv_heads, length, head_dim], and is both input and output."""
        key = tuple((cache.data_ptr(), cache.shape, cache.stride()) for cache in caches.values())
        if (binding := self._bindings.get(key)) is None:
            binding = self._bindings[key] = self._session.io_binding()
            for start, cache in caches.items():
                for index, layer in enumerate(cache):
                    for half, part in zip(("keys", "values"), layer.unbind(1), strict=True):
                        assert part.is_contiguous()  # It comes from `allocate_kv`.
                        place = ("cpu", 0, np.float32, part.shape, part.data_ptr())
                        binding.bind_input(f"{start}{half}_{index}", *place)
                        binding.bind_output(f"new_{start}{half}_{index}", *place)
        return binding

    def _rotation(self, length: int) -> Feeds:
        """Return RoPE's cosines and sines, for at least this many positions."""
        config = self._config
        if config.frequencies is not None and length > len(self._rotary_tables.get("cos", ())):
            angles = torch.arange(length)[:, None] * config.frequencies
            self._rotary_tables = {
                name: (wave * config.rotary_scale).to(config.rotary_dtype).float().numpy()
                for name, wave in (("cos", angles.cos()), ("sin", angles.sin()))
            }
        return self._rotary_tables


def _cut(span: Span, memory: CrossMemory | None) -> list[Span]:
    """onnxruntime's attention takes no more queries than keys, the spare one included."""
    if not memory:
        return [span]
    size = max(int(memory.lengths[span.slot]) - 1, 1)
    return [
        span._replace(start=at, stop=min(at + size, span.stop)) for at in range(span.start, span.stop, size)
    ]


def _lay_out(name: str, pages: list[int], lengths: list[int], count: int, padded: int) -> tuple[slice, Feeds]:
    """Attention runs on all pages from the first to the last of these, and the others among them are idle.

    Each sequence has `count` tokens in the pass, and its last one is repeated to make `padded`.
    """
    first, stop = min(pages), max(pages) + 1
    rows = np.array(pages) - first
    last, tokens = np.zeros(stop - first, np.int32), np.zeros((stop - first, padded), np.int64)
    last[rows] = np.array(lengths) - 1
    tokens[rows] = np.arange(len(rows))[:, None] * count + np.arange(padded).clip(max=count - 1)
    places = np.array([(row, token) for row in rows.tolist() for token in range(count)])
    feeds = {"padded": tokens, "places": places, "last": last, "longest": np.array(max(lengths), np.int32)}
    return slice(first, stop), {f"{name}_{key}": value for key, value in feeds.items()}

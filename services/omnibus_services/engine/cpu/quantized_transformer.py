"""Runs a causal transformer as one onnxruntime graph, which reads and writes the KV cache in place."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from onnxruntime import IOBinding
from torch import Tensor

from omnibus_services.engine.cpu.graph import Graph
from omnibus_services.engine.cpu.graph_cache import open_cached
from omnibus_services.engine.cpu.transformer_graph import TransformerGraph
from omnibus_services.engine.kvcache.layout import ContiguousBackend, CrossMemory, Span
from omnibus_services.engine.loading.onnx_session import RunOptions
from omnibus_services.engine.loading.weights import Weights

if TYPE_CHECKING:
    from omnibus_services.engine.transformer import TransformerConfig

Feeds = dict[str, NDArray[Any]]


class QuantizedTransformer:
    def __init__(self, config: "TransformerConfig", weights: Weights, prefix: str, first_layer: int) -> None:
        self._config, self._layers = config, slice(first_layer, first_layer + config.num_layers)

        def write() -> tuple[Graph, list[str]]:
            written = TransformerGraph(config, weights, prefix)
            return written.graph, [written.output, *written.cross_queries, *written.caches]

        self._session = open_cached(weights, (config, prefix), write)
        self._outputs = [
            each.name for each in self._session.get_outputs() if not each.name.startswith("new_")
        ]
        self._rotary_tables: Feeds = {}
        # Binding every layer's cache anew would cost a small model a tenth of its step.
        self._bindings: LRUCache[object, IOBinding] = LRUCache(64)

    def __call__(self, hidden: Tensor, attention: ContiguousBackend, memory: CrossMemory | None) -> Tensor:
        """A decode step is one run. Prompts take a run each, since attention pads them to one length."""
        spans, pool, inputs = attention.spans, attention.pool(self._config).numpy(), hidden.numpy()
        tokens = np.ascontiguousarray(inputs).reshape(-1, inputs.shape[-1])
        query_shape = (len(tokens), self._config.num_heads * self._config.head_dim)
        results = [np.empty_like(tokens), *(np.empty(query_shape, np.float32) for _ in self._outputs[1:])]
        groups, start = [spans], 0
        if attention.is_prefill:
            groups = [[part] for span in spans for part in _cut(span, memory)]
        for group in groups:
            count = group[0].stop - group[0].start
            own = slice(start, start := start + count * len(group))
            caches, feeds = _self_attention_inputs(pool[self._layers], group, count)
            if memory:
                cross_caches, cross_feeds = _cross_attention_inputs(
                    memory, group, count, attention.is_prefill
                )
                caches, feeds = caches | cross_caches, feeds | cross_feeds
            feeds |= {"hidden": tokens[own], **self._rotation(pool.shape[4])}
            self._run(caches, feeds, [result[own] for result in results], attention.options)
        if memory and memory.queries is not None:
            by_head = (*inputs.shape[:2], self._config.num_heads, -1)
            memory.queries += [torch.from_numpy(each.reshape(by_head)) for each in results[1:]]
        return torch.from_numpy(results[0].reshape(inputs.shape))

    def _run(
        self, caches: Feeds, feeds: Feeds, results: list[NDArray[np.float32]], options: RunOptions | None
    ) -> None:
        binding = self._bind(caches)
        for name, value in feeds.items():
            binding.bind_cpu_input(name, value)
        for name, result in zip(self._outputs, results, strict=True):
            binding.bind_output(name, *_place(result))
        self._session.run_with_iobinding(binding, options)

    def _bind(self, caches: Feeds) -> IOBinding:
        """Each cache is [layers, pages, 2, num_kv_heads, length, head_dim], and is both input and output."""
        key = tuple((cache.ctypes.data, cache.shape, cache.strides) for cache in caches.values())
        if (binding := self._bindings.get(key)) is None:
            binding = self._bindings[key] = self._session.io_binding()
            for start, cache in caches.items():
                for index, layer in enumerate(cache):
                    for half, part in (("keys", layer[:, 0]), ("values", layer[:, 1])):
                        binding.bind_input(f"{start}{half}_{index}", *_place(part))
                        binding.bind_output(f"new_{start}{half}_{index}", *_place(part))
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


def _place(array: NDArray[np.float32]) -> tuple[object, ...]:
    assert array.flags.c_contiguous and array.dtype == np.float32
    return "cpu", 0, np.float32, array.shape, array.ctypes.data


def _self_attention_inputs(
    pool: NDArray[np.float32], spans: Sequence[Span], count: int
) -> tuple[Feeds, Feeds]:
    """Attention rounds a lone query differently, and quantizing would magnify that.

    With a spare token after each span, a position's result is the same in a decode step and in any prefill.
    """
    lengths = [span.stop + 1 for span in spans]
    pages, feeds = _lay_out("self", [span.pages[0] for span in spans], lengths, count, count + 1)
    feeds["new_tokens"] = (feeds["self_last"] > 0) * np.int32(count + 1)
    return {"": pool[:, pages]}, feeds


def _cross_attention_inputs(
    memory: CrossMemory, spans: Sequence[Span], count: int, is_prefill: bool
) -> tuple[Feeds, Feeds]:
    """No decoded position is prefilled again, so only a prefill needs the spare token."""
    own, kv = [span.slot for span in spans], memory.kv.numpy()
    lengths = memory.lengths.numpy()[own].tolist()
    slots, feeds = _lay_out("cross", own, lengths, count, min(count + is_prefill, *lengths))
    feeds["no_tokens"] = np.empty((slots.stop - slots.start, 0, kv.shape[3] * kv.shape[5]), np.float32)
    return {"cross_": kv[:, slots]}, feeds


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
    last, tokens = [0] * (stop - first), [[0] * padded] * (stop - first)
    for number, (page, length) in enumerate(zip(pages, lengths, strict=True)):
        last[page - first] = length - 1
        tokens[page - first] = [number * count + min(token, count - 1) for token in range(padded)]
    feeds = {
        "padded": np.array(tokens),
        "places": np.array([(page - first, token) for page in pages for token in range(count)]),
        "last": np.array(last, np.int32),
        "longest": np.array(max(lengths), np.int32),
    }
    return slice(first, stop), {f"{name}_{key}": value for key, value in feeds.items()}

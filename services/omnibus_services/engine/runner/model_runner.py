"""Runs a model's prefill and decode passes over the KV cache, either eagerly or as CUDA graphs."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedAttention, CpuAttention
from omnibus_services.engine.kvcache.layout import Span
from omnibus_services.engine.kvcache.paged_attention import PagedAttention
from omnibus_services.engine.kvcache.pool import KVCache, allocate_pool
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.onnx_session import RunOptions
from omnibus_services.engine.pass_timer import timed
from omnibus_services.engine.runner.cuda_graph import CudaGraphRunner, batch_buckets
from omnibus_services.engine.runner.model import AutoregressiveModel
from omnibus_services.engine.runner.sequence import SequenceState
from omnibus_services.engine.runner.step_inputs import StepInputs
from omnibus_services.engine.runner.transfer import InputLayout, upload

# The running sequences wait while a pass of this many tokens runs, so it is the shortest efficient size.
CPU_PREFILL_TOKENS, GPU_PREFILL_TOKENS = 128, 1024
# A GPU's prefill cuts its prompts into rows of this many tokens, which are attention's tiles.
_ROW_TOKENS = 16


class PrefillRunner:
    """Runs parts of several prompts in one pass, of at most `max_rows` rows of `row_tokens` tokens."""

    def __init__(self, model: AutoregressiveModel, cache: KVCache, placement: Placement) -> None:
        self._model, self._cache, self._placement = model, cache, placement
        self.row_tokens = 1 if placement.can_sync else _ROW_TOKENS
        budget = CPU_PREFILL_TOKENS if placement.device.type == "cpu" else GPU_PREFILL_TOKENS
        self.max_rows = budget // self.row_tokens
        self._layout = InputLayout({"slot": cache.padding_slot, "positions": [-1] * self.row_tokens})
        self._graphs = None
        if placement.graphs:
            inputs = [
                torch.stack([tensor] * self.row_tokens)[None] for tensor in model.prefill_padding.values()
            ]
            row = [self._layout.pack(self._layout.padding, placement.device), *inputs]
            self._graphs = CudaGraphRunner(
                self._run_paged, [t.to(placement.device) for t in row], batch_buckets(self.max_rows)
            )

    @timed("Prefill")
    @torch.inference_mode()
    def __call__(
        self,
        spans: Sequence[Span],
        prompts: Sequence[Mapping[str, Tensor]],
        options: RunOptions | None = None,
    ) -> None:
        inputs = {name: self._join([each[name] for each in prompts]) for name in self._model.prefill_padding}
        with self._placement.group.mirror("prefill", spans):
            if self._graphs:
                self._graphs(self._pack(spans), *inputs.values())
            else:
                device = self._placement.device
                self._model.read(
                    self.attention(spans, options), **{name: each.to(device) for name, each in inputs.items()}
                )

    def attention(self, spans: Sequence[Span], options: RunOptions | None = None) -> CachedAttention:
        """Return the backend of a pass that runs without a graph."""
        if self._placement.can_sync:
            return CpuAttention(self._cache, spans, is_prefill=True, options=options)
        rows = self._layout.unpack(self._pack(spans).to(self._placement.device, non_blocking=True))
        return PagedAttention(self._cache, rows["slot"], rows["positions"], max(span.stop for span in spans))

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        """Lay one input out as [rows, tokens, ...]. Each prompt starts a row of its own."""
        if self._placement.can_sync:
            return torch.cat(list(parts))[None]
        size, shape = self.row_tokens, parts[0].shape[1:]
        padded = [piece for part in parts for piece in (part, part.new_zeros(-len(part) % size, *shape))]
        return torch.cat(padded).view(-1, size, *shape)

    def _pack(self, spans: Sequence[Span]) -> Tensor:
        rows = [(s.slot, start, s.stop) for s in spans for start in range(s.start, s.stop, self.row_tokens)]
        (slots, starts, stops), records = np.array(rows).T, self._layout.records(len(rows))
        positions = starts[:, None] + np.arange(self.row_tokens)
        records["slot"], records["positions"] = slots, np.where(positions < stops[:, None], positions, -1)
        return self._layout.pack(records, self._placement.device)

    def _run_paged(self, packed: Tensor, *inputs: Tensor) -> Tensor:
        rows = self._layout.unpack(packed)
        attention = PagedAttention(self._cache, rows["slot"], rows["positions"])
        hidden = self._model.read(attention, **dict(zip(self._model.prefill_padding, inputs, strict=True)))
        return hidden[:, 0, 0]  # Only the KV cache is wanted, so there is little to copy out of the graph.


class DecodeRunner:
    """Runs one decode step of many sequences. The outputs stay on the device as the next step's history."""

    def __init__(self, model: AutoregressiveModel, cache: KVCache, placement: Placement) -> None:
        self._model, self._cache, self._placement = model, cache, placement
        num_slots = cache.padding_slot
        self._inputs = StepInputs(model.decode_padding, num_slots)
        self._layout = self._inputs.layout
        self._history = allocate_pool(placement, num_slots + 1, *model.history_shape, dtype=torch.float32)
        self._graphs = None
        if placement.graphs:
            row = self._layout.pack(self._layout.padding, placement.device).to(placement.device)
            self._graphs = CudaGraphRunner(self._run, [row], batch_buckets(num_slots))

    def begin(self, sequence: SequenceState) -> None:
        self._inputs.begin(sequence)
        self._set_history(sequence.slot, sequence.inputs.history)

    @timed("Decode step")
    @torch.inference_mode()
    def __call__(self, sequences: Sequence[SequenceState]) -> Tensor:
        """Return a float32 row for each sequence: its finish flag, or NaN on overflow, and its output."""
        records = self._inputs.next_records(sequences)
        spans = [] if self._graphs else [sequence.span(1) for sequence in sequences]
        with self._placement.group.mirror("decode", records["slot"], records["position"], spans):
            return self._launch(records, spans)

    @torch.inference_mode()
    def follow(self, slots: ArrayLike, positions: ArrayLike, spans: Sequence[Span]) -> None:
        """Run another rank's part of a step that rank 0 has started."""
        records = self._layout.records(np.size(slots))
        records["slot"], records["position"] = slots, positions
        self._launch(records, spans)

    def _launch(self, records: NDArray[np.void], spans: Sequence[Span]) -> Tensor:
        packed = self._layout.pack(records, device := self._placement.device)
        if self._graphs:
            return self._graphs(packed)
        return self._run(packed.to(device, non_blocking=True), spans)

    def _set_history(self, slot: int, history: ArrayLike) -> None:
        rows = np.empty(self._model.history_shape, np.float32)
        rows[:] = history
        self._history[slot] = upload(rows, self._placement.device)

    def _run(self, packed: Tensor, spans: Sequence[Span] = ()) -> Tensor:
        inputs = self._layout.unpack(packed)
        slots, positions = inputs.pop("slot"), inputs.pop("position")
        attention: CachedAttention
        if self._placement.can_sync:
            attention = CpuAttention(self._cache, spans, is_prefill=False)
        else:
            length = max((span.stop for span in spans), default=None)
            attention = PagedAttention(self._cache, slots, positions[:, None], length)
        history = self._history[slots]
        values, hidden, finish_flag = self._model.step(attention, history=history, **inputs)
        flags = hidden.flatten(1).sum(1, dtype=torch.float32).mul_(0).add_(finish_flag)
        rows = torch.cat([flags[:, None], values], 1)
        # The next step may start before the host has seen an overflow, and must not index by a NaN.
        history = torch.cat([history[:, 1:], rows[:, None, 1:].nan_to_num(0, 0, 0)], 1)
        self._model.record(slots, values)
        self._history[slots] = history
        return rows

"""Defines what a caller asks of the engine, and the engine's record of it while it runs."""

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from omnibus_services.engine.kvcache.layout import Span
from omnibus_services.engine.kvcache.prefix_cache import Page
from omnibus_services.engine.loading.onnx_session import RunOptions


@dataclass(frozen=True)
class SequenceInputs:
    # Each position to prefill has a key. Two prompts share a cached prefix as far as their keys are equal.
    keys: Sequence[Hashable]
    prompt: Callable[[slice], Mapping[str, Tensor]]  # This returns the inputs of `read` for some positions.
    # These are the inputs of `step`, each as a list by step whose last value holds for all later steps.
    steps: Mapping[str, Sequence[Any]]
    history: ArrayLike  # The first step gets this in place of earlier outputs.
    num_steps: int  # The KV cache sets room aside for this many steps.
    seed: int | None = None
    first_step: int = 0  # A preempted sequence resumes its noise here.
    shares_prefix: bool = True
    # A twin has another prompt of the same length, and takes each step with this sequence, as classifier-free
    # guidance needs. Its outputs are only its own history.
    twin: "SequenceInputs | None" = None
    conversation_id: str | None = None


@dataclass(eq=False)
class SequenceState:
    slot: int
    inputs: SequenceInputs
    generator: torch.Generator
    caller: str = ""
    pages: list[Page] = field(default_factory=list)
    capacity: int = 0  # The pages have room for this many positions.
    length: int = 0  # This many positions are computed, or are being computed on the device.
    num_cached_tokens: int = 0  # The prefix cache held this many of them.
    # These pairs of a finish flag and an output have reached the host, and wait for the caller.
    unread: deque[tuple[int, NDArray[np.float32]]] = field(default_factory=deque)
    stopped: bool = False  # The model has finished or overflowed, so a step that ran ahead is discarded.
    overflowed: bool = False
    twin: "SequenceState | None" = None
    options: RunOptions = field(default_factory=RunOptions)

    @property
    def with_twin(self) -> "tuple[SequenceState, ...]":
        return (self, self.twin) if self.twin else (self,)

    def span(self, tokens: int) -> Span:
        return Span(self.slot, [page.index for page in self.pages], self.length, self.length + tokens)

"""Runs a rank other than 0, in a process of its own. It repeats rank 0's passes on its slices of the model.

It schedules nothing, samples nothing and sees no token: rank 0 broadcasts the embeddings of each pass.
"""

import ctypes
import logging
import os
import queue
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from omnibus.errors import SetupError, format_list
from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.layers.linear import Linear
from omnibus_services.engine.loading.device import Placement, choose_placement
from omnibus_services.engine.loading.memory import cache_budget
from omnibus_services.engine.parallel.leader import HEARTBEAT_SECONDS
from omnibus_services.engine.parallel.shards import ShardedWeights
from omnibus_services.engine.runner.model import AutoregressiveModel, StepOutput
from omnibus_services.engine.runner.model_runner import DecodeRunner, PrefillRunner
from omnibus_services.engine.transformer import Transformer
from omnibus_services.spec import ModelSpec, describe_error

_PR_SET_PDEATHSIG = 1


class _FollowerModel(AutoregressiveModel):
    """This makes the collectives of rank 0's model, in the same order."""

    history_shape = (1, 1)

    def __init__(self, transformer: Transformer, head: Linear, placement: Placement) -> None:
        self._transformer, self._head, self._placement = transformer, head, placement
        self.cache_shape, self.prefill_padding, self.decode_padding = transformer.config, {}, {}

    def read(self, attention: CachedAttention) -> Tensor:
        placement, shape = self._placement, (*attention.positions.shape, self._transformer.layers[0].width)
        embedded = torch.empty(shape, dtype=placement.dtype, device=placement.device)
        return self._transformer(placement.group.broadcast(embedded), attention)

    def step(self, attention: CachedAttention, history: Tensor) -> StepOutput:
        self._head(hidden := self.read(attention)[:, 0])
        return StepOutput(history[:, 0], hidden)


def follow(connection: Connection) -> None:
    """Take the other side of `start_followers`, then of `build_engine`, and then of each pass."""
    group, store, spec, leading = connection.recv()
    placement = replace(_place_like(leading, spec), group=group)
    group.connect(store, placement.device)

    source, prefix, kv_heads, config, head_name = connection.recv()
    weights = ShardedWeights(source, placement, kv_heads)
    transformer = Transformer(config, weights, prefix)
    model = _FollowerModel(transformer, weights.head(head_name), placement)
    group.least(cache_budget(placement), placement.device)

    (size,) = connection.recv()
    cache = KVCache(placement, config, size)
    # A capture makes collectives, so the runners are built in the engine's order.
    prefill, decode = PrefillRunner(model, cache, placement), DecodeRunner(model, cache, placement)
    calls: dict[str, Any] = {name: getattr(cache, name) for name in ("assign", "copy", "clear", "discard")}
    calls |= {"prefill": lambda spans: prefill(spans, []), "decode": decode.follow}
    while True:
        # A fault on this GPU leaves rank 0 waiting in a collective, and shows here only at the next call.
        if placement.device.type == "cuda" and not connection.poll(HEARTBEAT_SECONDS):
            torch.cuda.synchronize()
        name, *arguments = connection.recv()
        calls[name](*arguments)


def _place_like(leading: Placement, spec: ModelSpec) -> Placement:
    """The kernels and the graphs decide the shapes of the collectives, so every rank has rank 0's."""
    own = choose_placement(spec, leading.dtype)
    if failed := leading.kernels - own.kernels:
        raise SetupError(f"{own.device} cannot run the kernels {format_list(failed)}. Use --no-kernels.")
    return replace(leading, device=own.device, gpu_share=own.gpu_share)


def _report(connection: Connection, records: queue.SimpleQueue[logging.LogRecord]) -> None:
    """Send the log to rank 0, or else a heartbeat. A collective may never notice that rank 0 has gone."""
    with suppress(OSError):
        while True:
            try:
                connection.send(records.get(timeout=HEARTBEAT_SECONDS))
            except queue.Empty:
                connection.send(None)
    os._exit(1)


def main() -> None:
    # A terminal and a service manager signal every process, but rank 0 first finishes its requests.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # This ends even a follower that is frozen when rank 0 dies.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection, records = Connection(int(sys.argv[1])), queue.SimpleQueue[logging.LogRecord]()
    log = logging.getLogger("omnibus_services")
    log.addHandler(QueueHandler(records))
    log.setLevel(logging.INFO)
    (reporter := threading.Thread(target=_report, args=(connection, records))).start()
    try:
        follow(connection)
    except Exception as error:
        log.critical("%s", error if isinstance(error, SetupError) else describe_error(error))
    reporter.join()  # To exit now would fail rank 0's collective before it has the reason.


if __name__ == "__main__":
    main()

"""Implements rank 0's side of a group: it starts the followers, tells them what to run, and watches them.

A collective that one rank has left can never finish, so any failure ends the whole group, to be restarted.
"""

import atexit
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from omnibus.errors import SetupError
from omnibus_services.engine.loading.device import Placement, exit_for_restart
from omnibus_services.engine.parallel.group import Group
from omnibus_services.spec import ModelSpec, Rank, describe_error

FOLLOWER_MODULE = "omnibus_services.engine.parallel.follower"
HEARTBEAT_SECONDS = 0.5
# A follower that is silent for this long has frozen. Loading a library from a slow disk holds the GIL.
FROZEN_SECONDS, FROZEN_WHILE_LOADING_SECONDS = 10, 600
_EXIT_SECONDS = 5

log = logging.getLogger(__name__)


def start_followers(spec: ModelSpec, placement: Placement) -> Placement:
    """Start a process for each further rank of the spec, and return the placement with their group."""
    if not spec.followers:
        return placement
    device, size = placement.device, len(spec.ranks)
    if device.type == "cuda" and (count := torch.cuda.device_count()) < size:
        raise SetupError(f"{spec.name} is split over {size} GPUs, but torch sees {count}. Lower the size.")
    leader = Leader(size)
    for rank, (name, share) in enumerate(spec.followers, 1):
        default = f"cuda:{rank}" if device.type == "cuda" else "cpu"
        leader.add_follower(rank, spec.placed_on([Rank(name or default, share)]), placement)
    leader.connect(leader.store, device)
    return replace(placement, group=leader)


class Leader(Group):
    def __init__(self, size: int) -> None:
        super().__init__(0, size)
        self._folder = tempfile.TemporaryDirectory(prefix="omnibus-", ignore_cleanup_errors=True)
        self.store = Path(self._folder.name, "store")
        self._connections: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._frozen_seconds = FROZEN_WHILE_LOADING_SECONDS
        self._stopped = False
        atexit.register(self.stop)

    def add_follower(self, rank: int, spec: ModelSpec, placement: Placement) -> None:
        ours, theirs = Pipe()
        self._connections.append(ours)
        ours.send_bytes(pickle.dumps((Group(rank, self.size), self.store, spec, placement)))
        threading.Thread(target=self._run_follower, args=(rank, ours, theirs), daemon=True).start()

    def send(self, *message: Any) -> None:
        with self._ending_on_error():
            pickled = pickle.dumps(message)  # A connection's own pickler would put tensors in shared memory.
            for connection in self._connections:
                connection.send_bytes(pickled)

    @contextmanager
    def mirror(self, *message: Any) -> Iterator[None]:
        self.send(*message)
        with self._ending_on_error():
            yield
        self._frozen_seconds = FROZEN_SECONDS

    def stop(self) -> None:
        """End the followers, and wait until their GPUs are free for the next worker."""
        self._stopped = True
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        self._folder.cleanup()

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end_group(0, _describe_after_pause(describe_error(error)))
            raise

    def _run_follower(self, rank: int, ours: Connection, theirs: Connection) -> None:
        """The kernel kills a follower when the thread that started it ends, so this one lasts as long."""
        command = [sys.executable, "-P", "-m", FOLLOWER_MODULE, str(theirs.fileno())]
        # Rank 0 sets variables meanwhile, which can free the C environment under a child that inherits it.
        environment = dict(os.environ)
        try:
            with theirs:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=environment
                )
        except OSError as error:
            return self._end_group(rank, f"did not start ({error.strerror})")
        self._processes.append(process)
        try:
            problem = self._wait_for_problem(rank, ours)
        except (EOFError, OSError):
            problem = f"exited with status {process.wait()}"
        self._end_group(rank, problem)

    def _wait_for_problem(self, rank: int, connection: Connection) -> str:
        """Pass a follower's log on until it fails. Counting polls leaves a laptop's sleep out."""
        silence = 0.0
        while silence < self._frozen_seconds:
            if not connection.poll(HEARTBEAT_SECONDS):
                silence += HEARTBEAT_SECONDS
                continue
            silence, record = 0, connection.recv()
            if record and record.levelno == logging.CRITICAL:
                return _describe_after_pause(record.getMessage())
            if record:
                logging.getLogger(record.name).log(record.levelno, "Rank %d: %s", rank, record.getMessage())
        return f"has been frozen for {silence:g} s"

    def _end_group(self, rank: int, problem: str) -> None:
        if not self._stopped:
            log.error("Rank %d of %d %s, so all the ranks stop.", rank, self.size, problem)
            self.stop()
            exit_for_restart()


def _describe_after_pause(cause: str) -> str:
    """A rank's death fails the others' collectives too. This pause lets the log name the one that died."""
    time.sleep(HEARTBEAT_SECONDS)
    return f"failed ({cause})"

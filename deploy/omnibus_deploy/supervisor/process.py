"""Keeps child processes running, and leaves none behind."""

import asyncio
import json
import logging
import os
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from omnibus.errors import SetupError
from omnibus_deploy.logs import LogFormat

# The watchdog leads the children's process group, and kills it when stdin closes. The kernel closes that
# pipe however the supervisor dies, SIGKILL included.
_WATCHDOG = "trap '' TERM INT HUP; read -r line; kill -TERM 0; sleep 1; kill -KILL 0"
_MAX_BACKOFF_SECONDS = 10.0
_STABLE_SECONDS = 10.0  # A child that lasted this long is restarted without a backoff.
FROZEN_SECONDS = 30  # A worker that has not touched its health file for this long is killed.

log = logging.getLogger(__name__)


class Child:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: dict[str, str],
        group: int,
        log_file: Path | None,
        log_format: LogFormat,
    ) -> None:
        self._health_file = Path(environment["OMNIBUS_HEALTH_FILE"])
        self._log_format = log_format
        self.name = name
        self._log_file = log_file  # This is set if the child logs to a file, not to our pipe.
        self.restarts = False  # Until the stack is up, a child that exits is a failed start.
        self._command = command
        self._environment = environment
        self._group = group
        self._process: asyncio.subprocess.Process | None = None
        self._stopping = asyncio.Event()
        self.task = asyncio.create_task(self._keep_running())

    def terminate(self) -> None:
        self._stopping.set()
        if self._process:
            with suppress(ProcessLookupError):
                self._process.terminate()

    def kill(self) -> None:
        """End the process at once. It is restarted as after any exit."""
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()

    async def _keep_running(self) -> None:
        backoff = 0.0
        while not self._stopping.is_set():
            started = time.monotonic()
            status = await self._run_once()
            if self._stopping.is_set():
                return
            if not self.restarts:
                where = f" Its log is {self._log_file}." if self._log_file else ""
                raise SetupError(f"The {self.name} did not start (exit status {status}).{where}")
            stable = time.monotonic() - started > _STABLE_SECONDS
            backoff = 0.0 if stable else min(2 * backoff + 0.25, _MAX_BACKOFF_SECONDS)
            log.warning("The %s exited with status %d; restarting it.", self.name, status)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), backoff)

    async def _run_once(self) -> int:
        self._process = await asyncio.create_subprocess_exec(
            *self._command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=self._group,
            limit=2**24,
        )
        if self._stopping.is_set():
            self.terminate()
        assert self._process.stdout
        freeze_watcher = asyncio.create_task(self._kill_if_frozen())
        try:
            async for line in self._process.stdout:
                self._forward_log_line(line.decode(errors="replace").rstrip())
            return await self._process.wait()
        finally:
            freeze_watcher.cancel()
            self._health_file.unlink(missing_ok=True)

    def _forward_log_line(self, line: str) -> None:
        if self._log_format is LogFormat.text:
            log.warning("[%s] %s", self.name, line)
        elif line.startswith('{"'):
            log.warning("", extra={"line": f'{{"process": {json.dumps(self.name)}, {line[1:]}'})
        else:  # A library printed this line itself.
            log.warning("%s", line, extra={"fields": {"process": self.name}})

    async def _kill_if_frozen(self) -> None:
        """Count checks rather than clock time, so that a laptop's sleep does not look like a freeze."""
        mtime, stale_checks = None, 0
        while stale_checks < FROZEN_SECONDS:
            await asyncio.sleep(1)
            with suppress(FileNotFoundError):  # The child is still loading, or is not a worker.
                previous, mtime = mtime, self._health_file.stat().st_mtime
                stale_checks = stale_checks + 1 if mtime == previous else 0
        log.warning("The %s has been frozen for %d s; killing it.", self.name, FROZEN_SECONDS)
        self.kill()


class Supervisor:
    """The children have a process group of their own: Ctrl-C reaches us alone, and we stop them in order."""

    def __init__(self, environment: dict[str, str], log_format: LogFormat) -> None:
        self._environment = environment
        self._log_format = log_format
        self._health_dir = tempfile.TemporaryDirectory(prefix="omnibus-")
        self._watchdog = subprocess.Popen(["sh", "-c", _WATCHDOG], stdin=subprocess.PIPE, process_group=0)

    def start(
        self,
        name: str,
        command: Sequence[str],
        log_file: Path | None = None,
        variables: dict[str, str] | None = None,
    ) -> Child:
        health = {"OMNIBUS_HEALTH_FILE": str(Path(self._health_dir.name, secrets.token_hex(8)))}
        environment = self._environment | health | (variables or {})
        return Child(name, command, environment, self._watchdog.pid, log_file, self._log_format)

    async def stop(self, children: Iterable[Child]) -> None:
        children = list(children)
        for child in children:
            child.terminate()
        if children:
            await asyncio.wait([child.task for child in children])

    def kill_all(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._watchdog.pid, signal.SIGKILL)
        self._watchdog.communicate()
        self._health_dir.cleanup()

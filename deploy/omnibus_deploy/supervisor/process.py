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

# Leads the children's process group, and ends it when its input closes. The kernel closes that
# pipe however the supervisor dies, SIGKILL included.
_WATCHDOG = "trap '' TERM INT HUP; read -r line; kill -TERM 0; sleep 1; kill -KILL 0"
_MAX_BACKOFF_SECONDS = 10.0
_STEADY_SECONDS = 10.0  # a child that lasted this long is restarted without a pause
FROZEN_SECONDS = 30  # a worker that has not touched its health file for this long is killed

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
        self._log_file = log_file  # where it writes, if not to us
        self.restarts = False  # until the stack is up, a child that exits is a failed start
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

    async def _keep_running(self) -> None:
        pause = 0.0
        while not self._stopping.is_set():
            started = time.monotonic()
            status = await self._run_once()
            if self._stopping.is_set():
                return
            if not self.restarts:
                where = f" Its log is {self._log_file}." if self._log_file else ""
                raise SetupError(f"The {self.name} did not start (exit status {status}).{where}")
            steady = time.monotonic() - started > _STEADY_SECONDS
            pause = 0.0 if steady else min(2 * pause + 0.25, _MAX_BACKOFF_SECONDS)
            log.warning("The %s exited with status %d; restarting it.", self.name, status)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)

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
        watching = asyncio.create_task(self._kill_if_frozen(self._process))
        try:
            async for line in self._process.stdout:
                self._pass_on(line.decode(errors="replace").rstrip())
            return await self._process.wait()
        finally:
            watching.cancel()
            self._health_file.unlink(missing_ok=True)

    def _pass_on(self, line: str) -> None:
        if self._log_format is LogFormat.text:
            log.warning("[%s] %s", self.name, line)
        elif line.startswith('{"'):
            log.warning("", extra={"line": f'{{"process": {json.dumps(self.name)}, {line[1:]}'})
        else:  # a library's own printing
            log.warning("%s", line, extra={"fields": {"process": self.name}})

    async def _kill_if_frozen(self, process: asyncio.subprocess.Process) -> None:
        """Counted in looks, not by the clock, so that a laptop's sleep is not held against it."""
        touched, looks = None, 0
        while looks < FROZEN_SECONDS:
            await asyncio.sleep(1)
            with suppress(FileNotFoundError):  # it is loading, or is no worker
                before, touched = touched, self._health_file.stat().st_mtime
                looks = looks + 1 if touched == before else 0
        log.warning("The %s has been frozen for %d s; killing it.", self.name, FROZEN_SECONDS)
        with suppress(ProcessLookupError):
            process.kill()


class Supervisor:
    """The children have a process group of their own: Ctrl-C reaches us alone, and we stop them in order."""

    def __init__(self, environment: dict[str, str], log_format: LogFormat) -> None:
        self._environment = environment
        self._log_format = log_format
        self._health = tempfile.TemporaryDirectory(prefix="omnibus-")
        self._watchdog = subprocess.Popen(["sh", "-c", _WATCHDOG], stdin=subprocess.PIPE, process_group=0)

    def start(
        self,
        name: str,
        command: Sequence[str],
        log_file: Path | None = None,
        variables: dict[str, str] | None = None,
    ) -> Child:
        health = {"OMNIBUS_HEALTH_FILE": str(Path(self._health.name, secrets.token_hex(8)))}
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
        self._health.cleanup()

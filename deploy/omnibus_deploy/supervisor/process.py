"""Keeps child processes running, and leaves none behind."""

import asyncio
import json
import logging
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from omnibus import Client
from omnibus.errors import SetupError
from omnibus.protocol.wire import DRAIN_SECONDS
from omnibus_deploy.logs import LogFormat, LogLevel

OMNIBUS = (sys.executable, "-P", "-m", "omnibus_deploy")
# The watchdog leads the children's process group, and kills it when stdin closes. The kernel closes that
# pipe however the supervisor dies, SIGKILL included. It also removes the supervisor's folder, which is $0.
_WATCHDOG = """trap '' TERM INT HUP; read -r line; kill -TERM 0; rm -rf "$0"; sleep 1; kill -KILL 0"""
_ERROR_LINE = re.compile(r'^omnibus: (.+)|^\{"time".*"message": "omnibus: .*\}$')
_POLL_SECONDS = 0.05
_STOP_SECONDS = DRAIN_SECONDS + 5
_MAX_BACKOFF_SECONDS = 10.0
_STABLE_SECONDS = 10.0  # A child that lasted this long is restarted without a backoff.
FROZEN_SECONDS = 30  # A worker that has not touched its health file for this long is killed.

log = logging.getLogger(__name__)


def next_backoff(backoff: float, lasted: float) -> float:
    """Return the delay before a restart, from the last delay and the seconds that the process has lasted."""
    return 0.0 if lasted > _STABLE_SECONDS else min(2 * backoff + 0.25, _MAX_BACKOFF_SECONDS)


def child_environment(client: Client, log_format: LogFormat, log_level: LogLevel) -> dict[str, str]:
    """Stack files hold the children's settings. The URL may hold a password, so it is no argument."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OMNIBUS_")}
    return environment | flag_variables(
        nats=client.broker.url, namespace=client.namespace, log_format=log_format, log_level=log_level
    )


def flag_variables(**flags: object) -> dict[str, str]:
    return {f"OMNIBUS_{name.upper()}": str(value) for name, value in flags.items() if value}


def cancel_on_signals() -> None:
    """Cancel the current task at each signal to stop."""
    task = asyncio.current_task()
    assert task
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(signum) != signal.SIG_IGN or signum != signal.SIGHUP:  # Respect nohup.
            asyncio.get_running_loop().add_signal_handler(signum, task.cancel)


async def stop_in_order(*steps: Callable[[], Awaitable[None]]) -> None:
    for step in steps:
        with suppress(TimeoutError):
            await asyncio.wait_for(step(), _STOP_SECONDS)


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
        self.problem = ""  # This is the one-line error with which the child has stopped.
        self.status: int | None = None  # This is its last exit status.
        self._command = command
        self._environment = environment
        self._group = group
        self._process: asyncio.subprocess.Process | None = None
        self._stopping = asyncio.Event()
        self.task = asyncio.create_task(self._keep_running())

    async def ready(self) -> str:
        """Return what a worker writes in its health file once it serves, or nothing if it has ended."""
        while not self.task.done():
            with suppress(FileNotFoundError):
                if content := self._health_file.read_text():
                    return content
            await asyncio.wait([self.task], timeout=_POLL_SECONDS)
        return ""

    def terminate(self, signum: int = signal.SIGTERM) -> None:
        self._stopping.set()
        if self._process:
            with suppress(ProcessLookupError):
                self._process.send_signal(signum)

    def kill(self) -> None:
        """End the process at once. It is restarted as after any exit."""
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()

    async def _keep_running(self) -> None:
        backoff = 0.0
        while not self._stopping.is_set():
            started = time.monotonic()
            self.status = status = await self._run_once()
            if self._stopping.is_set():
                return
            if not self.restarts:
                where = f" Its log is {self._log_file}." if self._log_file else ""
                raise SetupError(f"The {self.name} did not start (exit status {status}).{where}")
            backoff = next_backoff(backoff, time.monotonic() - started)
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
        if error := _ERROR_LINE.search(line):
            self.problem = error[1] or json.loads(line)["message"].removeprefix("omnibus: ")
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
        self._children: set[Child] = set()
        self._folder = tempfile.TemporaryDirectory(prefix="omnibus-")
        self._watchdog = subprocess.Popen(
            ["sh", "-c", _WATCHDOG, self._folder.name], stdin=subprocess.PIPE, process_group=0
        )

    def file(self, name: str) -> Path:
        """Return a path in a private folder, which is made again if the system has cleared it away."""
        Path(self._folder.name).mkdir(mode=0o700, exist_ok=True)
        return Path(self._folder.name, name)

    def start(
        self,
        name: str,
        command: Sequence[str],
        log_file: Path | None = None,
        variables: dict[str, str] | None = None,
    ) -> Child:
        health = {"OMNIBUS_HEALTH_FILE": str(self.file(secrets.token_hex(8)))}
        environment = self._environment | health | (variables or {})
        child = Child(name, command, environment, self._watchdog.pid, log_file, self._log_format)
        self._children.add(child)
        child.task.add_done_callback(lambda _: self._children.discard(child))
        return child

    async def stop(self, children: Iterable[Child]) -> None:
        children = list(children)
        for child in children:
            child.terminate()
        if children:
            await asyncio.wait([child.task for child in children])

    async def close(self) -> None:
        """Kill whatever still runs."""
        for child in self._children:
            child.terminate()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._watchdog.pid, signal.SIGKILL)
        self._watchdog.communicate()
        self._folder.cleanup()
        await asyncio.gather(*(child.task for child in self._children), return_exceptions=True)

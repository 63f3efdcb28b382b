"""Real brokers, gateways and workers, as processes on free loopback ports."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import httpx
import psutil

from omnibus_deploy.supervisor.nats_server import find_nats_server
from tests.support.forking import Fork

ROOT = Path(__file__).parents[2]
OMNIBUS = [sys.executable, "-m", "omnibus_deploy"]
STAND_INS = [sys.executable, "-m", "tests.support.stand_ins"]

# `httpx.get` loads the certificate store for each call, which costs more than the request.
sync_http = httpx.Client(verify=False, timeout=120, limits=httpx.Limits(max_keepalive_connections=0))


def _unused_ports():
    """Yield ports below the kernel's ephemeral range, so that no outgoing connection can take one.

    A test process owns a block of them while it holds a UDP socket on the block's first number.
    """
    claims = []
    for first in range(20_000, 32_000, 100):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", first))
        except OSError:
            claim.close()
            continue
        claims.append(claim)
        for port in range(first, first + 100):
            try:
                socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                continue
            yield port


_PORTS, _PORTS_LOCK = _unused_ports(), threading.Lock()


def free_port():
    """Return a port that nothing listens on, and that no other call in any test process returns."""
    with _PORTS_LOCK:
        return next(_PORTS)


def clean_environment(**extra):
    # Without bytecode files, each of several hundred processes would compile the product again.
    dropped = ("OMNIBUS_", "PYTHONDONTWRITEBYTECODE")
    return {key: value for key, value in os.environ.items() if not key.startswith(dropped)} | extra


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.02)
    return result


def in_parallel(*functions):
    """Call each function on a thread of its own, and return their results in order."""
    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(lambda function: function(), functions))


def run_omnibus(*arguments, cwd=None, **environment):
    command = [*OMNIBUS, *map(str, arguments)]
    env = clean_environment(**environment)
    return subprocess.run(command, capture_output=True, text=True, timeout=90, cwd=cwd, env=env)


def fork_omnibus(*arguments, cwd=ROOT, **environment):
    """Do as `run_omnibus` does at a fraction of its cost, where the command's imports are not under test."""
    command = [*OMNIBUS, *map(str, arguments)]
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        process = Fork(command, cwd, clean_environment(**environment), stdout.name, stderr.name)
        try:
            return subprocess.CompletedProcess(command, process.wait(90), stdout.read(), stderr.read())
        finally:
            process.send_signal(signal.SIGKILL)


class Process:
    def __init__(self, command, log, ready, cwd=ROOT, fork=False, **environment):
        self._command, self._log, self._ready = list(map(str, command)), log, ready
        self._settings = {"cwd": cwd, "env": clean_environment(**environment)}
        self._fork = fork
        self.start()

    def start(self):
        if self._log.exists():  # The log from before a restart is kept for debugging.
            self._log.rename(self._log.with_suffix(f".before-{time.time_ns()}"))
        with self._log.open("w") as log:
            if self._fork:
                self.popen = Fork(self._command, stdout=self._log, stderr=self._log, **self._settings)
            else:
                self.popen = subprocess.Popen(self._command, stdout=log, stderr=log, **self._settings)
        self.system = psutil.Process(self.popen.pid)

    def ready(self):
        wait_until(lambda: self._ready in self.output or self.popen.poll() is not None, 240)
        assert self.popen.poll() is None, self.output
        return self

    @property
    def output(self):
        return self._log.read_text()

    @property
    def megabytes(self):
        return self.system.memory_info().rss / 1e6

    @property
    def cpu_seconds(self):
        return sum(self.system.cpu_times()[:2])

    def signal(self, number):
        self.popen.send_signal(number)
        if number == signal.SIGSTOP:  # On a busy machine, its other threads could still serve a request.
            wait_until(lambda: self.system.status() == psutil.STATUS_STOPPED)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.popen.wait()


class Site:
    """A broker, and whatever a test starts on it."""

    # The tests turn this on. Benchmarks leave it off, since a fork holds libraries that it does not use.
    forks = False

    def __init__(self, folder, broker_config="", jetstream=True):
        self.folder = folder
        self._processes, self._numbers = [], count()
        self.start_brokers(broker_config, jetstream)

    def start_brokers(self, broker_config, jetstream):
        folder = self.folder
        self.nats_port, monitor_port = free_port(), free_port()
        self.monitor_ports = [monitor_port]
        self.nats = f"nats://127.0.0.1:{self.nats_port}"
        config = folder / "nats.conf"
        config.write_text(
            f"listen: 127.0.0.1:{self.nats_port}\nhttp: 127.0.0.1:{monitor_port}\n{broker_config}"
        )
        storage = ["--jetstream", "--store_dir", folder] if jetstream else []
        self.broker = self.spawn([find_nats_server(), "-c", config, *storage], "Server is ready").ready()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            logging.info(process.output)  # pytest shows this if the test has failed.

    def spawn(self, command, ready, **settings):
        process = Process(command, self.folder / f"{next(self._numbers)}.log", ready, **settings)
        self._processes.append(process)
        return process

    def worker(self, *arguments, **settings):
        return self._worker([*OMNIBUS, "worker", *arguments, "--nats", self.nats], **settings)

    def stand_in(self, kind, *arguments, nats=None):
        """Start a worker from `stand_ins`. Within its `holding()`, the word `hold` blocks its model."""
        hold_file = self.folder / f"hold-{next(self._numbers)}"
        command = [*STAND_INS, kind, "--nats", nats or self.nats, "--hold-file", hold_file, *arguments]
        worker = self._worker(command)
        worker.holding = lambda: _existing(hold_file)
        return worker

    def _worker(self, command, **settings):
        worker = self.spawn(command, "Serving", **{"fork": self.forks} | settings).ready()
        wait_until(lambda: self._has_subscribed(worker))
        return worker

    def _has_subscribed(self, worker):
        """A worker logs its subjects before the broker has received its subscriptions."""
        announced = re.search(r'Serving on ([^"\n]*)', worker.output)[1].split(", ")
        ports = {link.laddr.port for link in worker.system.net_connections("tcp")}
        return any(
            entry["port"] in ports and {*announced} <= {*entry.get("subscriptions_list", [])}
            for entry in self._connections()
        )

    def gateway(self, *arguments, connected=True, **settings):
        port = free_port()
        command = [*OMNIBUS, "gateway", "--nats", self.nats, "--port", port, *arguments]
        gateway = self.spawn(command, "Listening", **{"fork": self.forks} | settings)
        gateway.port, gateway.url = port, f"http://127.0.0.1:{port}"
        gateway.speech = f"{gateway.url}/v1/audio/speech"
        gateway.ready()
        # The gateway listens even before it has reached the broker.
        expected = (200,) if connected else (200, 503)
        wait_until(lambda: health(gateway.url, "?only=gateway") in expected)
        return gateway

    def serve(self, *arguments, **settings):
        """Start a whole stack, with a broker of its own unless the arguments name one."""
        port, nats_port = free_port(), free_port()
        flags = ["--port", port, "--nats-port", nats_port, "--data-dir", self.folder / "data"]
        stack = self.spawn(
            [*OMNIBUS, "serve", *flags, *arguments], "curl ", cwd=self.folder, **settings
        ).ready()
        stack.url, stack.nats = f"http://127.0.0.1:{port}", f"nats://127.0.0.1:{nats_port}"
        return stack

    def subscriptions(self):
        connections = self._connections()
        return sorted(subject for entry in connections for subject in entry.get("subscriptions_list", []))

    def _connections(self):
        replies = [sync_http.get(f"http://127.0.0.1:{port}/connz?subs=1") for port in self.monitor_ports]
        return [entry for reply in replies for entry in reply.json()["connections"]]


@contextmanager
def _existing(file):
    file.touch()
    try:
        yield
    finally:
        file.unlink()


def health(url, query=""):
    with suppress(httpx.TransportError):
        return sync_http.get(f"{url}/health{query}").status_code
    return None

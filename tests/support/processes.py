"""Real brokers, gateways and workers, as processes on free loopback ports."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from omnibus_deploy.supervisor.nats_server import find_nats_server

ROOT = Path(__file__).parents[2]
OMNIBUS = [sys.executable, "-m", "omnibus_deploy"]
STAND_INS = [sys.executable, "-m", "tests.support.stand_ins"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def clean_environment(**extra):
    return {key: value for key, value in os.environ.items() if not key.startswith("OMNIBUS_")} | extra


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.05)
    return result


def run_omnibus(*arguments, cwd=None, **environment):
    command = [*OMNIBUS, *map(str, arguments)]
    env = clean_environment(**environment)
    return subprocess.run(command, capture_output=True, text=True, timeout=90, cwd=cwd, env=env)


class Process:
    def __init__(self, command, log, ready, cwd=ROOT, **environment):
        self._command, self._log, self._ready = list(map(str, command)), log, ready
        self._settings = {"cwd": cwd, "env": clean_environment(**environment), "stderr": subprocess.STDOUT}
        self.start()

    def start(self):
        if self._log.exists():  # kept for a look at what went before a restart
            self._log.rename(self._log.with_suffix(f".before-{time.time_ns()}"))
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(self._command, stdout=log, **self._settings)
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

    def kill(self):
        self.signal(signal.SIGKILL)
        self.popen.wait()


class Site:
    """A broker, and whatever a test starts on it."""

    def __init__(self, folder, broker_config="", jetstream=True):
        self.folder = folder
        self._processes = []
        self.start_brokers(broker_config, jetstream)

    def start_brokers(self, broker_config, jetstream):
        folder = self.folder
        self.nats_port, self._monitor_port = free_port(), free_port()
        self.nats = f"nats://127.0.0.1:{self.nats_port}"
        config = folder / "nats.conf"
        config.write_text(
            f"listen: 127.0.0.1:{self.nats_port}\nhttp: 127.0.0.1:{self._monitor_port}\n{broker_config}"
        )
        storage = ["--jetstream", "--store_dir", folder] if jetstream else []
        self.broker = self.spawn([find_nats_server(), "-c", config, *storage], "Server is ready").ready()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            logging.info(process.output)  # pytest shows it if the test failed

    def spawn(self, command, ready, **settings):
        self._processes.append(
            Process(command, self.folder / f"{len(self._processes)}.log", ready, **settings)
        )
        return self._processes[-1]

    def worker(self, *arguments, **environment):
        return self._worker([*OMNIBUS, "worker", *arguments, "--nats", self.nats], **environment)

    def stand_in(self, kind, *arguments, nats=None):
        return self._worker([*STAND_INS, kind, "--nats", nats or self.nats, *arguments])

    def _worker(self, command, **environment):
        worker = self.spawn(command, "Serving", **environment).ready()
        time.sleep(0.1)  # for its subscription to reach the broker
        return worker

    def gateway(self, *arguments, **environment):
        port = free_port()
        gateway = self.spawn(
            [*OMNIBUS, "gateway", "--nats", self.nats, "--port", port, *arguments], "Listening", **environment
        )
        gateway.port, gateway.url = port, f"http://127.0.0.1:{port}"
        gateway.speech = f"{gateway.url}/v1/audio/speech"
        gateway.ready()
        wait_until(lambda: health(gateway.url))
        return gateway

    def serve(self, *arguments, **settings):
        """A whole stack, with a broker of its own unless the arguments name one."""
        port, nats_port = free_port(), free_port()
        flags = ["--port", port, "--nats-port", nats_port, "--data-dir", self.folder / "data"]
        stack = self.spawn(
            [*OMNIBUS, "serve", *flags, *arguments], "curl ", cwd=self.folder, **settings
        ).ready()
        stack.url, stack.nats = f"http://127.0.0.1:{port}", f"nats://127.0.0.1:{nats_port}"
        return stack

    def subscriptions(self):
        connections = httpx.get(f"http://127.0.0.1:{self._monitor_port}/connz?subs=1").json()["connections"]
        return sorted(subject for entry in connections for subject in entry.get("subscriptions_list", []))


def health(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").status_code
    return None

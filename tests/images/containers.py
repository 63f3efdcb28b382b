"""Runs Compose's services with Buildah, doing what a Docker engine would do for them."""

import ctypes
import json
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from omnibus_deploy.supervisor.nats_server import find_nats_server
from tests.images.build import buildah, tag
from tests.support.processes import Process, wait_until

CLONE_NEWNET = 0x40000000


def leave_the_network():
    """Give this process and its children a loopback of their own, where every port is free."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):  # os.unshare needs Python 3.12.
        raise OSError(ctypes.get_errno(), "Cannot make a network namespace")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


class Container:
    """A service's container, with the service's environment and mounts. Volumes are folders in `folder`."""

    def __init__(self, name, service, folder):
        self.name, self._service, self._log = name, service, folder / f"{name}.log"
        self._id = buildah("from", "--add-host", "nats:127.0.0.1", tag(service["build"]["target"]))
        self._config = json.loads(buildah("inspect", self._id))["Docker"]["config"]
        self.root = Path(buildah("mount", self._id))
        self._options = [f"--env={key}={value}" for key, value in service["environment"].items()]
        self._options += [f"--volume={self._mount(volume, folder)}" for volume in service.get("volumes", [])]
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if self._process:
            with suppress(psutil.NoSuchProcess):
                for process in [*self._process.system.children(recursive=True), self._process.system]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            self._process.popen.wait()
            if kind:
                print(f"The log of {self.name}:\n{self._process.output}")
        buildah("rm", self._id)

    def _mount(self, volume, folder):
        source, target = volume["source"], volume["target"]
        if volume["type"] == "volume" and not (source := folder / source).exists():
            source.mkdir()
            with suppress(FileNotFoundError):  # Without that folder in the image, root keeps the volume.
                owner = (self.root / target.lstrip("/")).stat()
                os.chown(source, owner.st_uid, owner.st_gid)
        return f"{source}:{target}:{'ro' if volume.get('read_only') else 'rw'}"

    def _command(self, arguments, options=()):
        return ["buildah", "run", "--isolation=chroot", *self._options, *options, self._id, "--", *arguments]

    def run(self, *arguments, options=()):
        subprocess.run(self._command(arguments, options), stdin=subprocess.DEVNULL, check=True)

    def run_to_failure(self):
        """Run the service, which must fail, and return its output."""
        self.start()
        assert self._process.popen.wait(120), f"{self.name} ended without an error."
        return self._process.output

    def start(self):
        assert not self.is_healthy(), f"{self.name} passes its health check before it has started."
        command = self._command([*self._config["Entrypoint"], *self._service["command"]])
        self._process = Process(command, self._log, "")

    def is_healthy(self):
        _, *check = self._service.get("healthcheck", {}).get("test") or self._config["Healthcheck"]["Test"]
        result = subprocess.run(self._command(check), stdin=subprocess.DEVNULL, capture_output=True)
        return result.returncode == 0

    @property
    def is_running(self):
        return self._process.popen.poll() is None

    @property
    def processes(self):
        """The processes inside the container, the first one first."""
        return [each for each in self._process.system.children(recursive=True) if "python" in each.exe()]

    def stop(self):
        self.processes[0].terminate()
        status = self._process.popen.wait(int(self._service["stop_grace_period"].removesuffix("s")))
        # uvicorn raises the signal again once it has finished its responses.
        raised_again = self.name == "gateway" and "exited on terminated" in self._process.output
        assert status == 0 or raised_again, f"{self.name} ended with {status} on SIGTERM."


@contextmanager
def broker(folder):
    """The broker's image would need a container registry, so this machine's program stands for it."""
    command = [find_nats_server(), "--jetstream", "--store_dir", folder / "nats"]
    process = Process(command, folder / "nats.log", "Server is ready")
    try:
        yield process.ready()
    finally:
        process.kill()


@contextmanager
def up(services, names, folder):
    """Run the services beside a broker, yield them once all are healthy, and then stop them."""
    with ExitStack() as stack:
        stack.enter_context(broker(folder))
        containers = {name: stack.enter_context(Container(name, services[name], folder)) for name in names}
        for container in containers.values():
            container.start()

        def all_are_healthy():
            time.sleep(2)  # A check starts a container, which would slow the models' loading.
            for name, container in containers.items():
                assert container.is_running, f"{name} has ended."
            return all(container.is_healthy() for container in containers.values())

        wait_until(all_are_healthy, 300)
        for name, container in containers.items():
            users = {process.uids().effective for process in container.processes}
            assert users == {10001}, f"{name} runs as {users}."
        yield containers
        for container in containers.values():
            container.stop()

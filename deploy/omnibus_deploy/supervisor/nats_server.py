"""Finds a real nats-server, or obtains one without root."""

import hashlib
import io
import logging
import os
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
import urllib.request
from pathlib import Path

from platformdirs import user_cache_path

from omnibus.errors import SetupError

VERSION = "v2.11.17"
RELEASE = f"https://github.com/nats-io/nats-server/releases/download/{VERSION}"
SYSTEM_FOLDER = "/usr/sbin"  # Debian puts it here, off most users' PATH.

log = logging.getLogger(__name__)


def find_nats_server() -> Path:
    cache = user_cache_path("omnibus")
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), SYSTEM_FOLDER, str(cache)])
    if found := shutil.which("nats-server", path=search):
        return Path(found)
    for origin, obtain in (
        ("the system's packages", download_from_apt),
        ("its makers' release", download_from_release),
    ):
        log.info("Getting nats-server from %s", origin)
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                binary = obtain(Path(scratch))
                binary.chmod(0o755)
                subprocess.run([binary, "--version"], check=True, capture_output=True)
                return binary.replace(cache / "nats-server")
        except (OSError, ValueError, KeyError, subprocess.SubprocessError) as error:
            log.info("That did not work: %s", error)
    command = "brew install nats-server" if platform.system() == "Darwin" else "sudo apt install nats-server"
    raise SetupError(
        f"Omnibus needs nats-server. Install it ({command}), or name a running one with --nats URL."
    )


def read_version(binary: Path) -> tuple[int, ...]:
    output = subprocess.run([binary, "--version"], capture_output=True, text=True).stdout
    return tuple(map(int, re.findall(r"\d+", output)[:2]))


def download_from_apt(scratch: Path) -> Path:
    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=scratch, check=True, capture_output=True, timeout=180)

    try:
        run("apt-get", "download", "nats-server")
    except subprocess.CalledProcessError:
        # The system's lists are empty or stale, and only root may refresh those.
        (scratch / "lists" / "partial").mkdir(parents=True)
        private = ("-o", f"Dir::State::Lists={scratch / 'lists'}", "-o", f"Dir::Cache={scratch}")
        run("apt-get", *private, "update")
        run("apt-get", *private, "download", "nats-server")
    (package,) = scratch.glob("*.deb")
    run("dpkg-deb", "--extract", package, "unpacked")
    (binary,) = scratch.glob("unpacked/usr/*bin/nats-server")
    return binary


def download_from_release(scratch: Path) -> Path:
    def download(name: str) -> bytes:
        with urllib.request.urlopen(f"{RELEASE}/{name}", timeout=30) as response:
            return bytes(response.read())

    stem = release_name()
    listed_sums = [line.split() for line in download("SHA256SUMS").decode().splitlines()]
    archive = download(f"{stem}.tar.gz")
    if [hashlib.sha256(archive).hexdigest(), f"{stem}.tar.gz"] not in listed_sums:
        raise ValueError(f"{stem}.tar.gz does not match its checksum")
    binary = scratch / "nats-server"
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        binary.write_bytes((tar.extractfile(f"{stem}/nats-server") or io.BytesIO()).read())
    return binary


def release_name() -> str:
    machine = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
    return f"nats-server-{VERSION}-{platform.system().lower()}-{machine}"

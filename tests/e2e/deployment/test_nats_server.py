import hashlib
import os
import shutil
import subprocess
import tarfile

import pytest

from omnibus.errors import SetupError
from omnibus_deploy.supervisor import nats_server
from tests.support.tools import require_tool


@pytest.fixture
def release(tmp_path):
    """This folder stands in for the NATS release page, and holds a real nats-server."""
    folder, name = tmp_path / "release", nats_server.release_name()
    folder.mkdir()
    with tarfile.open(folder / f"{name}.tar.gz", "w:gz", compresslevel=1) as tar:
        tar.add(nats_server.find_nats_server().resolve(), f"{name}/nats-server")
    digest = hashlib.sha256((folder / f"{name}.tar.gz").read_bytes()).hexdigest()
    (folder / "SHA256SUMS").write_text(f"{'0' * 64}  other.zip\n{digest}  {name}.tar.gz\n")
    return folder


@pytest.fixture
def bare_machine(release, tmp_path, monkeypatch):
    folders = [folder for folder in os.get_exec_path() if not shutil.which("nats-server", path=folder)]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(nats_server, "SYSTEM_FOLDER", str(tmp_path))
    monkeypatch.setattr(nats_server, "RELEASE", release.as_uri())


def is_nats_server(binary):
    return b"nats-server" in subprocess.check_output([binary, "--version"])


@pytest.mark.slow
def test_the_broker_is_installed_from_apt_with_empty_lists_and_cached(
    bare_machine, release, tmp_path, monkeypatch
):
    require_tool("apt-get", in_ci=False)
    shutil.rmtree(release)
    (tmp_path / "lists" / "partial").mkdir(parents=True)
    (tmp_path / "apt.conf").write_text(f'Dir::State::Lists "{tmp_path}/lists"; Dir::Cache "{tmp_path}";')
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    binary = nats_server.find_nats_server()
    assert is_nats_server(binary)
    assert list(binary.parent.iterdir()) == [tmp_path / "cache" / "omnibus" / "nats-server"]
    assert os.listdir(tmp_path / "lists") == ["partial"]  # noqa: PTH208
    monkeypatch.setenv("PATH", str(tmp_path))
    assert nats_server.find_nats_server() == binary


def test_without_apt_the_broker_comes_from_the_release(bare_machine, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert is_nats_server(nats_server.find_nats_server())


def test_a_download_that_fails_its_checksum_is_not_kept(bare_machine, release, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with next(release.glob("*.tar.gz")).open("ab") as archive:
        archive.write(b"\0")
    with pytest.raises(SetupError, match="install nats-server"):
        nats_server.find_nats_server()
    assert not list((tmp_path / "cache" / "omnibus").iterdir())

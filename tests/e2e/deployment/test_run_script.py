import re
import shutil
import subprocess

from tests.support.nvidia_smi import install_nvidia_smi
from tests.support.processes import ROOT


def test_run_without_python_says_how_to_install_it(tmp_path):
    shutil.copy(ROOT / "run", tmp_path)
    for tool in ("dirname", "uname"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    result = subprocess.run([tmp_path / "run"], env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1
    assert "apt install python3" in result.stderr or "brew install python" in result.stderr


def test_run_replaces_torchs_cpu_build_once_the_machine_has_a_gpu(tmp_path, monkeypatch):
    for name in ("run", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (programs := tmp_path / ".venv" / "bin").mkdir(parents=True)
    for name in ("python", "pip", "omnibus"):
        (programs / name).write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/calls\necho Version: 2.13.0+cpu\n')
        (programs / name).chmod(0o755)

    def installs(nvidia_smi):
        install_nvidia_smi(tmp_path, monkeypatch, nvidia_smi)
        (tmp_path / "calls").write_text("")
        subprocess.run([tmp_path / "run", "serve"], check=True, capture_output=True)
        return re.findall(r"uninstall|\[torch\]", (tmp_path / "calls").read_text())

    assert installs("exit 9") == ["[torch]"]
    assert installs("exit 9") == []
    assert installs("exit 0") == ["uninstall", "[torch]"]
    assert installs("exit 0") == []

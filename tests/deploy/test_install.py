import shutil
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, free_port, health
from tests.support.sound import read_wav


@pytest.mark.real_weights
def test_a_wheel_of_what_the_dockerfile_copies_speaks_from_any_folder(site, tmp_path):
    """In a new environment, so with the declared dependencies alone, and without torch."""
    source, environment = tmp_path / "src", tmp_path / "venv"
    source.mkdir()
    for line in (ROOT / "deploy" / "Dockerfile").read_text().splitlines():
        for name in line.split()[1:-1] if line.startswith("COPY") else ():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    install = ["install", "--no-compile", "--constraint", source / "constraints.txt", wheel]
    subprocess.run([*pip, "--python", environment / "bin" / "python", *install], check=True)
    shutil.rmtree(source)

    omnibus = environment / "bin" / "omnibus"
    flags = ["--nats", site.nats, "--port", free_port(), "--data-dir", "data"]
    stack = site.spawn([omnibus, "serve", *flags], "curl ", cwd=tmp_path).ready()
    assert "Leaving out assistant, smollm2, whisper, which need the extra `torch`" in stack.output
    assert health(f"http://127.0.0.1:{flags[3]}") == 200
    subprocess.run(
        [omnibus, "say", "Installed.", "-o", "a.wav", "--nats", site.nats], cwd=tmp_path, check=True
    )
    assert read_wav((tmp_path / "a.wav").read_bytes())[0].max() > 0.1
    without_torch = subprocess.run([omnibus, "worker", "stable-audio"], capture_output=True, text=True)
    assert "needs the extra `torch`" in without_torch.stderr


def test_run_without_python_says_how_to_install_it(tmp_path):
    shutil.copy(ROOT / "run", tmp_path)
    for tool in ("dirname", "uname"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    result = subprocess.run([tmp_path / "run"], env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1
    assert "apt install python3" in result.stderr or "brew install python" in result.stderr

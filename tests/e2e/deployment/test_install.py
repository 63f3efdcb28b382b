import shutil
import subprocess
import sys

import pytest

from tests.support.dockerfile import IMPORT_EVERYTHING, SOURCES, image
from tests.support.processes import ROOT, free_port, health, sync_http
from tests.support.sound import read_wav


def install(requirement, environment, constraints):
    """Install from pip's index with uv, which takes a fifth of pip's time. Torch is the CPU build."""
    pip = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    settings = {
        key.rpartition(".")[2]: value.strip("'")
        for key, _, value in (line.partition("=") for line in pip.splitlines())
    }
    places = [f"--{key}={settings[key]}" for key in ("index-url", "find-links") if key in settings]
    command = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "install",
        "--quiet",
        "--system-certs",
        "--python",
        environment,
    ]
    subprocess.run(
        [*command, *(places or ["--torch-backend=cpu"]), "--constraint", constraints, requirement], check=True
    )


@pytest.mark.slow
@pytest.mark.real_weights
def test_what_each_image_installs_works_in_a_new_environment_from_any_folder(site, tmp_path):
    source, environment = tmp_path / "src", tmp_path / "venv"
    source.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    install(f"{source}{image('gateway')['extras']}", environment, source / "constraints.txt")

    omnibus, port = environment / "bin" / "omnibus", free_port()
    flags = ["--nats", site.nats, "--port", port, "--data-dir", "data"]
    stack = site.spawn([omnibus, "serve", *flags], "curl ", cwd=tmp_path).ready()
    assert "Leaving out assistant, smollm2, whisper, which need the extra `torch`" in stack.output
    assert health(f"http://127.0.0.1:{port}") == 200
    assert "javascript" in sync_http.get(f"http://127.0.0.1:{port}/page/main.js").headers["content-type"]
    subprocess.run(
        [omnibus, "say", "Installed.", "-o", "a.wav", "--nats", site.nats], cwd=tmp_path, check=True
    )
    assert read_wav((tmp_path / "a.wav").read_bytes())[0].max() > 0.1
    without_torch = subprocess.run([omnibus, "worker", "stable-audio"], capture_output=True, text=True)
    assert "needs the extra `torch`" in without_torch.stderr
    stack.kill()

    (extras,) = {image(target)["extras"] for target in ("worker-cpu", "worker-cuda")}
    install(f"{source}{extras}", environment, source / "constraints.txt")
    subprocess.run([environment / "bin" / "python", "-c", IMPORT_EVERYTHING], cwd=tmp_path, check=True)
    shutil.rmtree(environment)  # pytest would otherwise keep this gigabyte.

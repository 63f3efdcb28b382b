import subprocess
import sys

from tests.support.processes import ROOT, clean_environment


def test_the_gpu_command_works_in_its_small_form():
    command = [sys.executable, "-m", "tests.benchmarks.gpu", "--small"]
    result = subprocess.run(command, cwd=ROOT, env=clean_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for measure in (
        "Qwen3-TTS: real time",
        "VoxCPM2: p95",
        "Eight at once",
        "Decoding 5 s: time",
        "10 steps",
    ):
        assert f"| {measure}" in result.stdout

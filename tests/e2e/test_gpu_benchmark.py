"""The command that runs every GPU test and benchmark, as far as it runs without a GPU."""

import math
import subprocess
import sys

import pytest

from tests.benchmarks.gpu import run_gpu_tests
from tests.support.processes import ROOT, clean_environment

pytestmark = pytest.mark.slow
LOAD_MEASURES = [
    f"{model}: {measure}"
    for model in ("Qwen3-TTS", "VoxCPM2")
    for measure in ("first audio, alone", "p95 of it, at 20 requests a second", "real time, with 4 listeners")
]
# These rows have a figure for diffusers too.
SOUND_MEASURES = [
    "Decoding 5 s: time",
    "Full length, 2 steps",
    "Eight at once, a minute",
    "10 steps during 100, to the same alone",
]
MEMORY, DIFFERENCE = "Decoding 5 s: peak memory beyond the weights", "Largest difference, as 16-bit WAV"


def run_without_gpu(*flags):
    command = [sys.executable, "-m", "tests.benchmarks.gpu", *flags]
    environment = clean_environment(CUDA_VISIBLE_DEVICES="")
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def parse_figure(cell):
    return float(cell.split()[0].replace(",", ""))


@pytest.mark.timeout(600)
def test_the_small_form_measures_every_row_and_says_that_it_ran_no_gpu_test():
    result = run_without_gpu("--small")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "There is no CUDA device, so the GPU tests are left out." in result.stdout

    table = [line.split("|")[1:4] for line in result.stdout.splitlines() if line.startswith("| ")]
    rows = {measure.strip(): cells for measure, *cells in table}
    assert set(rows) == {"Measure", *LOAD_MEASURES, *SOUND_MEASURES, MEMORY, DIFFERENCE}
    for measure in LOAD_MEASURES + SOUND_MEASURES:
        assert 0 < parse_figure(rows[measure][0]) < math.inf, measure
    for measure in (*SOUND_MEASURES, MEMORY):
        assert 0 < parse_figure(rows[measure][1]) < math.inf, measure
    assert 0 < parse_figure(rows[DIFFERENCE][0]) <= 1e-3
    # So small a model may decode in memory that the process already holds.
    assert 0 <= parse_figure(rows[MEMORY][0]) < math.inf


def test_the_full_form_refuses_to_run_without_a_gpu():
    result = run_without_gpu()
    assert result.returncode == 1
    assert "There is no CUDA device" in result.stderr


@pytest.mark.parametrize(
    ("mark", "body", "succeeds"),
    [
        pytest.param("gpu", "pass", True, id="one passes"),
        pytest.param("gpu", "assert False", False, id="one fails"),
        pytest.param("gpu", "pytest.skip()", False, id="all are skipped"),
        pytest.param("other", "pass", False, id="none is selected"),
    ],
)
def test_the_gpu_tests_succeed_only_if_some_ran_and_none_failed(tmp_path, mark, body, succeeds):
    (tmp_path / "test_one.py").write_text(f"import pytest\n@pytest.mark.{mark}\ndef test_one(): {body}\n")
    assert run_gpu_tests(tmp_path) is succeeds

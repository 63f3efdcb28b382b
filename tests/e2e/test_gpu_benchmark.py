"""The command that runs every GPU test and benchmark, as far as it runs without a GPU."""

import math
import re
import subprocess
import sys
from itertools import product

import pytest

from tests.benchmarks.gpu import find_gpu_tests, run_parts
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
def test_the_small_form_measures_every_row_and_says_that_it_ran_no_gpu_test(tmp_path):
    result = run_without_gpu("--small", "--report", tmp_path / "report.md")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "There is no CUDA device, so the GPU tests are left out." in result.stdout

    _, machine, passes, *others = (tmp_path / "report.md").read_text().split("\n## ")
    assert "Triton" in machine
    timed = [line.split("|")[1:5] for line in passes.splitlines() if " ms" in line]
    both = {(name.strip(), int(crowd)): cells for name, crowd, *cells in timed}
    for case in product(("Prefill", "Decode step", "Codec, 1-frame chunks"), (1, 4)):
        assert all(0 < parse_figure(cell) < math.inf for cell in both[case]), case

    table = [line.split("|")[1:4] for line in "".join(others).splitlines() if line.startswith("| ")]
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


def test_a_chosen_part_runs_alone_and_adds_to_the_report(tmp_path):
    (report := tmp_path / "report.md").write_text("Earlier.\n")
    assert run_without_gpu("machine", "--small", "--report", report).returncode == 0
    assert re.findall(r"^(?:## )?(Earlier|\w+(?=, at ))", report.read_text(), re.M) == ["Earlier", "machine"]
    assert "There is no part 'crowds'" in run_without_gpu("crowds", "--small").stderr


def test_every_file_with_a_gpu_test_is_found():
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "-m", "gpu"]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    files = {ROOT / name for name in re.findall(r"^(tests/\S+\.py):", listed, re.M)}
    assert files
    assert files <= set(find_gpu_tests(ROOT / "tests"))


def test_the_run_goes_on_after_a_failure_a_crash_and_a_hang(tmp_path):
    bodies = {
        "FAILED": "assert False",
        "CRASHED with SIGKILL": "os.kill(os.getpid(), 9)",
        "FAILED: every test was skipped": "pytest.skip()",
        "passed": "pass",
    }
    parts = {verdict: tmp_path / f"test_{number}.py" for number, verdict in enumerate(bodies)}
    for verdict, body in bodies.items():
        parts[verdict].write_text(f"import os, pytest\n@pytest.mark.gpu\ndef test_one(): {body}\n")
    report = tmp_path / "report.md"
    assert not run_parts(parts, report, 120)
    assert not run_parts({"HUNG": ["-c", "import time; time.sleep(100)"]}, report, 2)
    assert all(f"- {verdict}: {verdict}\n" in report.read_text() for verdict in [*bodies, "HUNG"])
    assert 'File "<string>", line 1' in report.read_text()  # This is where it hung.
    assert run_parts({"passed": parts["passed"]}, report, 120)

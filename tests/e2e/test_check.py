"""`omnibus check` has a model speak, transcribes the speech, and scores it."""

import re
import signal
import subprocess

import pytest

from omnibus.errors import SetupError
from omnibus_deploy.cli import check as check_module
from omnibus_deploy.cli.check import check, word_error_rate
from omnibus_services.engine.kernels.selection import KERNELS
from tests.support.families import KINDS, each_kind, having
from tests.support.hardware import cached
from tests.support.pretend_cuda import pretend_cuda
from tests.support.processes import OMNIBUS, clean_environment, fork_omnibus
from tests.support.texts import EIGHT
from tests.support.tts_stages import tiny_checkpoint

TRANSCRIBER = "openai/whisper-tiny"


def run_check(*arguments):
    """Run the command with no time limit, since a published model may take many minutes on a CPU."""
    command = [*OMNIBUS, "check", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def read_error_rate(report):
    assert "x real time" in report
    return float(re.search(r"Word error rate: (.*)%", report)[1])


@pytest.mark.real_weights
def test_a_model_that_speaks_passes():
    assert read_error_rate(run_check("piper", "--text", EIGHT[3], "--transcriber", TRANSCRIBER)) < 15


@pytest.mark.real_weights
@each_kind(having("needs_reference")[:1])
def test_a_model_that_makes_noise_fails_and_one_that_only_clones_is_given_reference_audio(capsys, kind):
    """This runs in the test's process, which has torch already. The command exits 1 on any `SetupError`."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises(SetupError, match="The check failed"):
            check(str(tiny_checkpoint(kind)), text=["Good day."], transcriber=TRANSCRIBER)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert read_error_rate(capsys.readouterr().out) > 50


@pytest.mark.slow
@pytest.mark.real_weights
@each_kind(having("voices")[:1])
def test_on_a_gpu_it_describes_the_machine_and_times_each_pass(capsys, monkeypatch, tmp_path, kind):
    stack = tmp_path / "stack.toml"
    stack.write_text(f'[models.tiny]\nsource = "{tiny_checkpoint(kind)}"\nmax_batch = 2\nmax_context = 256')
    monkeypatch.setattr(check_module, "_TIMED_CROWDS", (1,))
    monkeypatch.setattr(check_module, "_TIMED_FRAMES", 4)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pretend_cuda(), pytest.raises(SetupError, match="The check failed"):
        check(str(stack), text=["Good day."], transcriber=TRANSCRIBER, device="cuda:1", dtype="float32")
    report = capsys.readouterr().out
    assert re.match(
        r"torch \S+, CUDA \S+, Triton \S+\nNVIDIA driver: .*\nDevice: cuda:1, in float32\nCard: Pretend",
        report,
    )
    assert report.count("FAILED its check") == len(KERNELS)  # None of them runs on a pretend GPU.
    timed = re.findall(r"\| (\w+).* \| 1 \| [\d,.]+ ms, batch of 1 \| [\d,.]+ ms", report)
    assert set(timed) == {"Prefill", "Decode", "Codec"}


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(name, marks=cached(name, kind.cached_file))
        for kind in KINDS
        for name in kind.repositories
    ],
)
def test_whisper_hears_what_the_published_weights_say(model):
    two_segments = " ".join(EIGHT)
    assert read_error_rate(run_check(model, "--text", EIGHT[0], "--text", two_segments)) < 10


@pytest.mark.real_weights
@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["whisper"], "one speech model"),
        (["piper", "--text", "..."], "--text"),
        (["piper", "--voice", "x"], "ljspeech"),
    ],
)
def test_a_mistake_is_reported_in_one_line(arguments, hint):
    result = fork_omnibus("check", *arguments, "--transcriber", TRANSCRIBER)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1, result.stderr
    assert hint in result.stderr


def test_the_word_error_rate_ignores_case_and_punctuation():
    assert word_error_rate(["It’s a Café.", "One two"], ["it's a café", "one"]) == 1 / 5
    assert word_error_rate(["你好，世界。"], ["你好世间"]) == 1 / 4

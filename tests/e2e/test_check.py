import re
import subprocess

import pytest

from omnibus_deploy.cli.check import word_error_rate
from tests.support.checkpoints import qwen3_tts
from tests.support.hardware import cached
from tests.support.processes import OMNIBUS, clean_environment, run_omnibus
from tests.support.texts import EIGHT

LISTENER = ["--transcriber", "openai/whisper-tiny"]
PUBLISHED = [
    *(f"Qwen/Qwen3-TTS-12Hz-1.7B-{task}" for task in ("CustomVoice", "VoiceDesign", "Base")),
    *(f"Qwen/Qwen3-TTS-12Hz-0.6B-{task}" for task in ("CustomVoice", "Base")),
    "openbmb/VoxCPM2",
    "bosonai/higgs-audio-v2-generation-3B-base",
    "bosonai/higgs-audio-v3-tts-4b",
    "inclusionAI/Ming-omni-tts-0.5B",
    "fishaudio/s2-pro",
    *(f"OpenMOSS-Team/MOSS-TTS{variant}-v1.5" for variant in ("", "-Local-Transformer")),
]
MARKERS = dict.fromkeys(PUBLISHED, "config.json")
MARKERS |= {"mistralai/Voxtral-4B-TTS-2603": "params.json", "FunAudioLLM/Fun-CosyVoice3-0.5B-2512": "llm.pt"}


def checked(*arguments):
    command = [*OMNIBUS, "check", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    assert "x real time" in result.stdout, result.stderr
    return result.returncode, float(re.search(r"Word error rate: (.*)%", result.stdout)[1])


@pytest.mark.real_weights
def test_a_model_that_speaks_passes():
    status, rate = checked("piper", "--text", EIGHT[3], *LISTENER)
    assert (status, rate < 15) == (0, True)


@pytest.mark.real_weights
def test_one_that_makes_noise_fails_and_one_that_only_clones_is_given_a_sample(tmp_path):
    status, rate = checked(qwen3_tts.checkpoint(tmp_path, "Base"), "--text", "Good day.", *LISTENER)
    assert (status, rate > 50) == (1, True)


@pytest.mark.parametrize(
    "model", [pytest.param(model, marks=cached(model, file)) for model, file in MARKERS.items()]
)
def test_whisper_hears_what_the_published_weights_say(model):
    status, rate = checked(model, "--text", EIGHT[0], "--text", " ".join(EIGHT))  # which is two segments
    assert (status, rate < 10) == (0, True)


@pytest.mark.real_weights
@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["whisper"], "one speech model"),
        (["piper", "--text", "..."], "--text"),
        (["piper", "--voice", "x"], "ljspeech"),
    ],
)
def test_a_mistake_is_one_line(arguments, says):
    result = run_omnibus("check", *arguments, *LISTENER)
    assert (result.returncode, result.stderr.count("\n"), says in result.stderr) == (1, 1, True), (
        result.stderr
    )


def test_words_count_and_their_spelling_of_case_and_punctuation_does_not():
    assert word_error_rate(["It’s a Café.", "One two"], ["it's a café", "one"]) == 1 / 5
    assert word_error_rate(["你好，世界。"], ["你好世间"]) == 1 / 4

"""The manual's package of families, installed by pip beside Omnibus, speaks through HTTP."""

import os
import subprocess
import sys

import httpx
import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import tiny_chat
from tests.support.manual import examples
from tests.support.processes import OMNIBUS, clean_environment
from tests.support.sound import pitch, read_wav

PAGE = "docs/adding-a-model.md"
MODULES = [
    f"{family}/{name}.py" for family in ("beeper", "hummer") for name in ("__init__", "files", "adapter")
]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Return the folder into which pip has installed the package."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    (source / "pyproject.toml").write_text(examples(PAGE, "toml")[0])
    for name, code in zip(MODULES, examples(PAGE, "python"), strict=True):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(code)
    flags = "--no-index", "--no-deps", "--no-build-isolation", "--target", target
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *flags, source], check=True)
    return target


def beside(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def speak(site, installed, *model, **request):
    site.spawn([*OMNIBUS, "worker", *model, "--nats", site.nats], "Serving", **beside(installed)).ready()
    return read_wav(httpx.post(site.gateway().speech, json=request).raise_for_status().content)


def test_the_minimal_family_speaks(site, installed):
    samples, rate = speak(site, installed, "beeper", input="It costs **$2**.", voice="high")
    assert len(samples) / rate == 4 * 0.25  # "It costs two dollars."
    assert pitch(samples, rate) == pytest.approx(440, rel=0.01)


def test_the_frame_model_comes_before_the_built_in_chat_family_and_hums_its_tokens(site, installed, tmp_path):
    folder = tiny_chat.checkpoint(tmp_path / "model", "qwen2")
    (folder / "hummer.json").touch()
    greedy = {"max_new_tokens": 6, "extra_params": {"temperature": 0}}
    samples, rate = speak(site, installed, str(folder), "--dtype", "float32", input="Count.", **greedy)

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    prompt = torch.tensor([tokenizer.encode("<|im_start|>Count.<|im_end|>")])
    tokens = transformers.Qwen2ForCausalLM.from_pretrained(folder, dtype=torch.float32).generate(
        prompt, do_sample=False, max_new_tokens=6, prefix_allowed_tokens_fn=lambda *_: range(64)
    )
    hertz = np.abs(np.fft.rfft(samples.reshape(6, rate // 10))).argmax(1) * 10
    assert hertz.tolist() == (200 + 10 * tokens[0, -6:]).tolist()


@pytest.mark.parametrize(
    ("target", "cause"), [("missing:FAMILY", "ModuleNotFoundError"), ("os:sep", "`Family`")]
)
def test_an_entry_point_that_does_not_load_is_named_in_one_line(tmp_path, target, cause):
    (metadata := tmp_path / "broken-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[omnibus.families]\nbroken = {target}\n")
    result = subprocess.run(
        [*OMNIBUS, "pull", "piper"],
        capture_output=True,
        text=True,
        env=clean_environment() | beside(tmp_path),
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"broken = {target}" in line
    assert cause in line

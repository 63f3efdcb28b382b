"""Each further family through HTTP, from its own worker, which knows it by its files on a stand-in hub."""

import base64

import httpx
import numpy as np
import pytest

from tests.parity.recorded import CASES, CHECKPOINTS, FILE, STRIDE
from tests.support.hub import hub
from tests.support.processes import Site, wait_until
from tests.support.sound import read_wav
from tests.support.speaking import difference

HEARD = [
    "Higgs v2, a clone",
    "Higgs v3, a clone",
    "Voxtral, guided",
    "Ming, a clone",
    "Fish, a clone",
    "MOSS delay, a clone",
    "CosyVoice3, tags",
]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("families")) as site:
        site.front = site.gateway()
        yield site


@pytest.mark.parametrize("case", HEARD)
def test_it_gives_the_recorded_waveform(stack, tmp_path, case):
    kind, request = CASES[case]
    folder, name = CHECKPOINTS[kind](tmp_path / "model"), "some/" + kind.replace(" ", "-")
    repositories = {name: folder}
    if (codec := folder / "audio_tokenizer").exists():  # which is published apart
        (apart := tmp_path / "apart").mkdir()
        (apart / "config.json").write_text("{}")
        codec.rename(apart / codec.name)
        repositories |= {"k2-fsa/OmniVoice": apart, "OpenMOSS-Team/MOSS-Audio-Tokenizer": apart / codec.name}
    with hub(repositories, tmp_path / "cache") as source:
        worker = stack.worker(name, "--dtype", "float32", **source.environment)
    if "ref_audio" in request:
        request = request | {
            "ref_audio": "data:audio/wav;base64," + base64.b64encode(request["ref_audio"]).decode()
        }
    wait_until(lambda: name in httpx.get(f"{stack.front.url}/v1/models").text)
    response = httpx.post(stack.front.speech, json=request | {"model": name}, timeout=120)
    worker.kill()
    assert difference(read_wav(response.raise_for_status().content)[0][::STRIDE], np.load(FILE)[case]) < 1e-4
    assert "arning" not in worker.output

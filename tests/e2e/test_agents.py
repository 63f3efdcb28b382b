import json
import os
import subprocess

import pytest

from tests.support.processes import ROOT
from tests.support.sound import transcribe, word_error_rate

SAID = "The train leaves at seven in the morning."


@pytest.mark.real_weights
@pytest.mark.skipif(
    "AGENTS_PYTHON" not in os.environ, reason="needs Pipecat and LiveKit: see docs/testing.md"
)
def test_pipecat_and_livekit_speak_and_an_interruption_stops_the_work(site, tmp_path):
    stack = site.serve("piper", "openai/whisper-tiny", "--api-key", "sesame")
    script = ROOT / "tests" / "support" / "agent_frameworks.py"
    subprocess.run([os.environ["AGENTS_PYTHON"], "-P", script, stack.url, "sesame", tmp_path], check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results) == 3
    for name, result in results.items():
        assert (result["running"], result["errors"]) == ([1, 0], []), name
        # Nothing of the interrupted answer comes after it.
        heard = [transcribe((tmp_path / f"{name}.wav").read_bytes()), result.get("heard", SAID)]
        assert max(word_error_rate(SAID, text.replace("7", "seven")) for text in heard) < 0.2, heard

"""Smart Turn is given what its makers' code gives it, and its verdict sets the silence that ends a turn."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from omnibus_services.turns import smart_turn
from omnibus_services.turns.files import local_smart_turn
from omnibus_services.turns.service import TurnService
from tests.support.recordings import said
from tests.support.tools import require_agents_python
from tests.support.turns import RATE, detect, in_room, named, trimmed

pytestmark = [pytest.mark.slow, pytest.mark.real_weights]

FINISHED = "What time does the shop open on Sunday?"
UNFINISHED = "My number is four five six, and,"

MAKERS = """
import sys
from unittest.mock import Mock
import numpy as np
sys.modules["pipecat_resampler"] = Mock()  # It is not always installed, and is not used at 16 kHz.
from pipecat.audio.turn.smart_turn import local_smart_turn_v3 as makers

seen, compute = [], makers.compute_whisper_log_mel_features
makers.compute_whisper_log_mel_features = lambda clip, **more: seen.append(compute(clip, **more)) or seen[-1]
analyzer = makers.LocalSmartTurnAnalyzerV3()
verdicts = [analyzer._predict_endpoint(clip)["prediction"] for clip in np.load(sys.argv[1]).values()]
np.savez(sys.argv[1], features=seen, verdicts=verdicts)
"""


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """Make pipecat-ai's distribution, and no other of its environment, visible to this process."""
    code = "from importlib.metadata import distribution; print(distribution('pipecat-ai').locate_file(''))"
    packages = subprocess.check_output([require_agents_python(), "-c", code], text=True).strip()
    for entry in Path(packages).glob("pipecat*"):
        (tmp_path / entry.name).symlink_to(entry)
    monkeypatch.syspath_prepend(tmp_path)
    assert local_smart_turn()


def unfinished():
    return trimmed(said(UNFINISHED))


async def test_the_features_and_verdicts_are_the_makers(installed, tmp_path):
    clips = [said(FINISHED), unfinished(), np.tile(said(FINISHED), 5)]
    assert len(clips[-1]) > smart_turn.WINDOW_SAMPLES
    np.savez(file := tmp_path / "clips.npz", *clips)
    subprocess.run([require_agents_python(), "-c", MAKERS, file], check=True, capture_output=True)
    theirs, model = np.load(file), smart_turn.SmartTurn()
    model.open()
    np.testing.assert_allclose(list(map(smart_turn.features, clips)), theirs["features"], atol=1e-4)
    assert [await model.is_finished(clip) for clip in clips] == theirs["verdicts"].tolist() == [1, 0, 1]


async def test_a_finished_turn_ends_soon_and_an_unfinished_one_waits(installed):
    service = TurnService()

    async def silence(*parts, **fields):
        events = await detect(
            service, in_room(1.0, *parts, 9.0), piece_bytes=9999, type="semantic_vad", **fields
        )
        (end,) = named(events, "end")
        return end.audio_ms - 1000 * (
            1 + sum(part if np.isscalar(part) else len(part) / RATE for part in parts)
        )

    finished = trimmed(said(FINISHED))
    assert 400 < await silence(finished) < 550
    assert 400 < await silence(finished, 0.3, finished) < 550
    for eagerness, milliseconds in (("high", 2000), ("auto", 4000), ("low", 8000)):
        assert await silence(unfinished(), eagerness=eagerness) == pytest.approx(milliseconds, abs=120)

"""Recordings as people send them, through the gateway and the command, to Whisper's published weights."""

import re

import numpy as np
import pytest

from omnibus.transcripts import MAX_FILE_BYTES
from tests.support.processes import Site, fork_omnibus, in_parallel, sync_http
from tests.support.recordings import said, saved
from tests.support.sound import word_error_rate
from tests.support.videos import RATE, video

pytestmark = pytest.mark.real_weights
SHORT = "What is the capital of France?"
LONG = (
    "When the last of the guests had finally gone home, we sat down in the kitchen and talked for an hour, "
    "and nobody wanted to go to bed."
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("subtitles")) as site:
        site.front, _ = in_parallel(site.gateway, lambda: site.worker("whisper"))
        yield site


def post(site, file, route="transcriptions", **fields):
    return sync_http.post(f"{site.front.url}/v1/audio/{route}", files={"file": file}, data=fields)


def run_command(site, folder, name, file):
    (folder / name).write_bytes(file)
    return fork_omnibus("transcribe", name, "-o", "a.srt", "--nats", site.nats, cwd=folder)


@pytest.mark.parametrize("way", ["transcriptions", "translations", "command", "command, re-encoded"])
def test_cues_are_short_and_follow_a_videos_clock(site, tmp_path, way):
    first, second = said(SHORT, RATE), said(LONG, RATE)
    file = video("mp4", "aac", {5: first, 18: second})
    if way == "command, re-encoded":  # MP4 allows a box of padding.
        file += MAX_FILE_BYTES.to_bytes(4) + b"free" + bytes(MAX_FILE_BYTES - 8)
    if way.startswith("command"):
        assert run_command(site, tmp_path, "a.mp4", file).returncode == 0
        written = (tmp_path / "a.srt").read_text()
    else:
        written = post(site, file, way, response_format="srt").text
    cues = [
        (int(start) / 1000, int(end) / 1000, text)
        for start, end, text in re.findall(
            r"00:00:(\d+) --> 00:00:(\d+)\n(.+?)\n\n", re.sub(r"(?<=\d),", "", written), re.DOTALL
        )
    ]
    assert word_error_rate(f"{SHORT} {LONG}", " ".join(text for _, _, text in cues)) < 0.1
    times = [*cues[0][:2], cues[1][0], cues[-1][1]]
    assert times == pytest.approx([5, 5 + len(first) / RATE, 18, 18 + len(second) / RATE], abs=0.4), written
    for start, end, text in cues:
        assert end - start <= 7
        assert re.fullmatch(r".{1,42}(\n.{1,42})?", text)


def test_a_hole_of_a_year_is_refused(site, tmp_path):
    file = video("matroska", "flac", {0: said(SHORT, RATE), 3e7: said(SHORT, RATE)}, pictures=False)
    assert post(site, file).status_code == 413
    assert "too long" in run_command(site, tmp_path, "a.mkv", file + bytes(MAX_FILE_BYTES)).stderr


def test_an_inverted_channel_and_a_three_letter_language(site):
    file = saved(np.outer(said(SHORT), [1, -1]))
    assert word_error_rate(SHORT, post(site, file, language="eng").json()["text"]) == 0


def test_bare_g711(site, tmp_path):
    mulaw, alaw = (saved(said(SHORT, 8000), 8000, "RAW", law) for law in ("ULAW", "ALAW"))
    for file in (("blob", mulaw, "audio/basic"), ("a.alaw", alaw, "application/octet-stream")):
        assert word_error_rate(SHORT, post(site, file).json()["text"]) == 0
    assert run_command(site, tmp_path, "a.mulaw", mulaw).returncode == 0
    assert word_error_rate(SHORT, (tmp_path / "a.srt").read_text()) == 0

import json

import pytest
from PIL import Image

from tests.support.processes import (
    fork_omnibus,
    in_parallel,
    run_omnibus,
)


def test_bench_reports_gaps_and_errors_as_a_table_json_and_a_plot(site, tmp_path):
    gateway, _ = in_parallel(lambda: site.gateway("--api-key", "secret-key"), lambda: site.stand_in("tone"))
    common = ["bench", "--url", gateway.url, "--model", "tone", "--api-key", "secret-key"]
    texts = [
        "--text",
        "a b",
        "--text",
        "a slow slow slow slow",
        "--text",
        "a slow fail",
        "--extra-body",
        '{"speed": 4}',
    ]
    result = fork_omnibus(
        *common, *texts, "-n", 6, "-c", 2, "--json", "a.json", "--plot", "a.png", cwd=tmp_path
    )
    report = json.loads((tmp_path / "a.json").read_text())
    assert (result.returncode, report["requests"], report["errors"]) == (1, 6, 2)
    assert 2 <= report["requests_with_gaps"] <= 4
    assert report["results"][0]["audio_seconds"] == pytest.approx(0.125, abs=0.03)
    assert 0 < report["first_audio"]["p50"] <= report["first_audio"]["max"]
    for words in ("First audio", "Real-time factor", "Errors: 2"):
        assert words in result.stdout
    assert Image.open(tmp_path / "a.png").size == (1200, 480)

    result = run_omnibus(
        *common, "--rate", 20, "-n", 20, "--json", "-", "--extra-body", '{"stream_format": "sse"}'
    )
    assert (result.returncode, json.loads(result.stdout)["errors"]) == (0, 0)
    assert json.loads(result.stdout)["results"][-1]["started"] > 0.5
    assert "401" in fork_omnibus(*common[:-2], OMNIBUS_API_KEY="secret-key").stderr
    assert fork_omnibus("bench", "--url", "http://127.0.0.1:80x").stderr.endswith("Invalid port: '80x'\n")

import time

import httpx

from tests.support.processes import sync_http
from tests.support.sound import read_wav

STACK = """
[models.first]
[models.second]
[defaults]
speech = "second"
[aliases.models]
tts-1-hd = "first"
[aliases.voices]
Alloy = "Nova"
"""


def test_health_and_errors_follow_the_models_that_the_gateway_expects(site, tmp_path):
    (tmp_path / "stack.toml").write_text(STACK)
    gateway = site.gateway("--stack", tmp_path / "stack.toml")

    def speak(**fields):
        return sync_http.post(gateway.speech, json={"input": "a", "response_format": "wav", **fields})

    site.stand_in("tone", "--name", "first")
    health = sync_http.get(f"{gateway.url}/health")
    assert (health.status_code, health.json()["reason"]) == (503, "No worker is serving: second.")
    statuses = [
        speak(model=name).status_code for name in ("first", "tts-1-hd", "second", "tts-1", "", "third")
    ]
    assert statuses == [200, 200, 503, 503, 503, 404]

    site.stand_in("tone", "--name", "second")
    assert sync_http.get(f"{gateway.url}/health").json() == {"status": "healthy"}
    assert sync_http.head(f"{gateway.url}/health").status_code == 200
    loudness = [round(float(read_wav(speak(voice=voice).content)[0].max()), 2) for voice in ("alloy", "echo")]
    assert loudness == [0.25, 0.5]


def test_with_no_worker_at_all_every_request_is_a_503_at_once(site):
    gateway = site.gateway()
    with httpx.Client() as http:
        for model in ("anything", None):
            started = time.monotonic()
            response = http.post(gateway.speech, json={"input": "a", "model": model})
            assert time.monotonic() - started < 1
            assert (response.status_code, response.json()["error"]["code"]) == (503, "no_worker")
            assert response.headers["retry-after"] == "1"
        assert http.get(f"{gateway.url}/health").status_code == 503
        assert http.get(f"{gateway.url}/v1/models").json() == {"object": "list", "data": []}

        site.stand_in("tone", "--name", "Org/Tone-1.0")
        site.stand_in("tone", "--name", "Org/Tone-1.0")
        assert http.post(gateway.speech, json={"input": "a"}).status_code == 200
        assert [model["id"] for model in http.get(f"{gateway.url}/v1/models").json()["data"]] == [
            "Org/Tone-1.0"
        ]

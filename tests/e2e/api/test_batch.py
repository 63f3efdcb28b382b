import base64

import pytest

from tests.support.sound import read_wav
from tests.support.stand_ins import PCM


@pytest.fixture
def batch(shared_site, http):
    return lambda **fields: http.post(f"{shared_site.front.speech}/batch", json={"model": "tone"} | fields)


async def test_items_keep_their_order_override_defaults_and_fail_alone(batch):
    items = [
        {"input": "slow " + "a " * 99, "response_format": None},
        {"input": "a fail"},
        {"input": "a", "response_format": "wav", "speaker": "nova"},
        {"input": "a", "speed": 9},
        {},
    ]
    body = (await batch(items=items, response_format="pcm", voice="plain")).json()
    first, failed, third, too_fast, empty = body["results"]
    assert (body["total"], body["succeeded"], body["failed"], body["id"][:13]) == (5, 2, 3, "speech-batch-")
    assert [result["index"] for result in body["results"]] == [0, 1, 2, 3, 4]
    assert first["media_type"] == "audio/pcm"
    assert base64.b64decode(first["audio_data"], validate=True) == 100 * PCM
    assert read_wav(base64.b64decode(third["audio_data"]))[0].max() == pytest.approx(0.25, abs=0.001)
    assert (failed["status"], set(failed)) == ("error", {"index", "status", "error"})
    assert (too_fast["error"][:6], empty["error"][:6]) == ("speed:", "input:")


async def test_a_shared_seed_gives_what_a_single_request_gives(batch, shared_site, http):
    request = {"model": "piper", "seed": 4, "input": "Hello."}
    (result,) = (await batch(model="piper", seed=4, items=[{"input": "Hello."}])).json()["results"]
    assert (
        base64.b64decode(result["audio_data"])
        == (await http.post(shared_site.front.speech, json=request)).content
    )
    assert result["usage"]["input_tokens"] > 0


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"items": []}, 400, "items"),
        ({"items": [{"input": "a"}] * 33}, 400, "items"),
        ({"items": ["a"]}, 400, "items"),
        ({"items": [{"input": "a"}], "response_format": "aiff"}, 400, "response_format"),
        ({"items": [{"input": "a"}], "model": "nothing"}, 404, "model"),
    ],
)
async def test_an_invalid_batch_is_refused_as_a_whole(batch, fields, status, param):
    response = await batch(**fields)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)

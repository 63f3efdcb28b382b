"""The metrics and the logs."""

import json
import re
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from omnibus import Client
from tests.support.processes import OMNIBUS, in_parallel, sync_http, wait_until
from tests.support.sound import samples_of

KEY = {"Authorization": "Bearer secret-key"}


@pytest.fixture
def stack(site):
    (site.folder / "stack.toml").write_text('[pipelines.talker]\nthinker = "parrot"\ntts = "tone"\n')
    site.parts = in_parallel(
        lambda: site.stand_in("tone", "--log-format", "json"),
        lambda: site.stand_in("parrot", "--log-format", "json"),
        lambda: site.worker("talker", "--stack", site.folder / "stack.toml", "--log-format", "json"),
        lambda: site.gateway("--api-key", "secret-key", "--log-format", "json"),
    )
    site.front = site.parts[-1]
    return site


def scrape(stack, query=""):
    text = sync_http.get(f"{stack.front.url}/metrics{query}", headers=KEY).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert len({(sample.name, str(sample.labels)) for sample in samples}) == len(samples)
    return lambda name, **labels: sum(
        sample.value
        for sample in samples
        if sample.name == f"omnibus_{name}" and labels.items() <= sample.labels.items()
    )


async def test_metrics_count_by_model_and_stage_also_for_a_direct_publisher(stack):
    stack.stand_in("tone", "--name", 'qu"oted', "--max-jobs", 1)
    of = {"model": 'qu"oted', "stage": "tts"}
    async with Client(stack.nats) as client:
        async with client.run("tts", of["model"], {"input": "occupy"}) as first:
            await anext(first)
            async with client.speak(of["model"], "a") as second:
                wait_until(lambda: scrape(stack)("running_requests", **of))
                await client.discover()
                wait_until(lambda: scrape(stack)("queue_depth", **of) == 1)
                await first.cancel()
                assert len([frame async for frame in second]) == 2
        # This is synthesised more slowly than it plays.
        await samples_of(client.speak(of["model"], "a slow slow slow slow", speed=4))
    for body in ({"model": of["model"], "input": "fail"}, {"model": "made-up", "input": "a"}):
        sync_http.get(f"{stack.front.url}/v1/models", headers=KEY)
        sync_http.post(stack.front.speech, json=body, headers=KEY)
    sync_http.get(f"{stack.front.url}/v1/audio/voices", headers=KEY)

    value = wait_until(lambda: (seen := scrape(stack))("requests_total", **of) == 4 and seen)
    assert [value(f"{name}_count", **of) for name in ("first_audio_seconds", "real_time_factor")] == [3, 2]
    assert [value("errors_total", **of, code=code) for code in ("internal", "cancelled")] == [1, 1]
    assert value("real_time_factor_sum", **of) > 2
    assert value("playback_gaps_total", **of) >= 2
    assert value("queue_wait_seconds_sum", **of) > 0.3
    assert value("batch_size_count", **of) >= 8
    assert (value("queue_depth", **of), value("running_requests", **of)) == (0, 0)
    assert value("gateway_errors_total", **of, code="internal") == 1
    assert value("gateway_errors_total", model="unknown", code="model_not_found") == 1
    assert value("gateway_errors_total", stage="voices", code="no_worker") == 1
    assert value("http_requests_total", route="/v1/audio/speech", status="404") == 1
    assert scrape(stack, "?only=gateway")("requests_total") == 0
    assert scrape(stack, "?only=workers")("broker_connected") == 0


def test_every_stage_logs_the_request_id_and_none_logs_the_content(stack):
    chat = {
        "model": "talker",
        "modalities": ["text", "audio"],
        "messages": [{"role": "user", "content": "secret"}],
    }
    url = f"{stack.front.url}/v1/chat/completions"
    named = sync_http.post(url, json=chat | {"request_id": "secret"}, headers=KEY).headers["x-request-id"]
    wait_until(lambda: all(named in part.output for part in stack.parts))
    for given, kept in (("mine-1", True), ("my secret", False)):
        reply = sync_http.post(url, json=chat, headers=KEY | {"X-Request-Id": given})
        assert (reply.headers["x-request-id"] == given) == kept

    for body in (
        {"input": "a secret-fail"},
        {"input": "a", "voice": "secret"},
        {"input": "secret", "model": "made\nup"},
    ):
        with sync_http.stream(
            "POST", stack.front.speech, json={"model": "tone", "stream": True} | body, headers=KEY
        ):
            pass
    sync_http.delete(
        f"{stack.front.url}/v1/audio/voices/secret?secret", headers={"Authorization": "Bearer secret"}
    )
    failed = sync_http.post(stack.front.speech, json={"model": "tone", "input": "secret-fail"}, headers=KEY)
    wait_until(
        lambda: all(failed.headers["x-request-id"] in part.output for part in (stack.parts[0], stack.front))
    )
    lines = [json.loads(line) for part in stack.parts for line in part.output.splitlines()]
    assert {line.get("stage") for line in lines if line.get("request_id") == named} == {
        None,
        "pipeline",
        "thinker",
        "tts",
    }
    (trace,) = [
        line["trace"] for line in lines if "trace" in line and failed.headers["x-request-id"] in line.values()
    ]
    (refusal,) = [line for line in lines if line.get("status") == 404]
    assert [refusal[key] for key in ("code", "param", "model")] == ["model_not_found", "model", r"'made\nup'"]
    assert "in sound\n" in trace
    assert "ZeroDivisionError" in trace
    assert [line for line in lines if "secret" in str(line)] == []


def test_a_trace_shows_what_a_group_of_failures_holds_and_none_of_their_messages():
    program = """
import logging
from omnibus_deploy import logs
logs.set_up()
word = "sec" + "ret"
try:
    try:
        {}[word]
    finally:
        raise ExceptionGroup(word, [OverflowError(word)])
except Exception:
    logging.exception("Failed")
"""
    log = subprocess.run([OMNIBUS[0], "-c", program], capture_output=True, text=True).stderr
    assert re.findall(r"^(\w+) \(its", log, re.M) == ["KeyError", "OverflowError", "ExceptionGroup"]
    assert "secret" not in log

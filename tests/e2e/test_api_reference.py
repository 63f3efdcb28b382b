"""The OpenAPI document, and its page. The examples are sent in the tests of the stacks that serve them."""

import re

import jsonschema
import pytest
from playwright.async_api import expect

from omnibus.formats import FORMATS
from omnibus_gateway.openapi.examples import USAGES
from tests.support.browser import playground, screenshot
from tests.support.openapi import execute, field, list_operations, open_route
from tests.support.processes import in_parallel, sync_http
from tests.support.recordings import hum, saved


def test_every_route_has_examples_that_fit_its_schema(shared_site):
    operations = list_operations(url := shared_site.front.url)
    components = sync_http.get(f"{url}/docs/openapi.json").json()["components"]
    assert {f"{method.upper()} {path}" for method, path, _ in operations} == set(USAGES)
    for _, path, operation in operations:
        assert operation["security"] == ([] if path == "/health" else [{"key": []}])
        if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
            for example in body["examples"].values():
                jsonschema.validate(example["value"], body["schema"] | {"components": components})
    speech = components["schemas"]["SpeechBody"]["properties"]
    assert components["schemas"]["SpeechBody"]["required"] == ["input"]
    assert {"voice", "speed", "seed", "sample_rate"} <= set(speech)
    assert speech["response_format"]["enum"] == [*FORMATS, None]
    assert speech["extra_params"]["type"] == "object"


def test_the_gateway_serves_all_that_the_page_names(shared_site):
    page = sync_http.get(f"{shared_site.front.url}/docs")
    assert page.headers["content-security-policy"].startswith("default-src 'self';")
    links = re.findall(r'(?:src|href)="(.*?)"', page.text)
    assert len(links) > 4
    assert {sync_http.get(shared_site.front.url + link).status_code for link in links} == {200}
    assert sync_http.get(f"{shared_site.front.url}/docs/assets/serving.py").status_code == 404


@pytest.mark.slow
async def test_the_page_sends_the_key_a_chosen_file_and_a_chosen_format_and_plays_speech(site, tmp_path):
    gateway, *_ = in_parallel(
        lambda: site.gateway("--api-key", "sesame"),
        lambda: site.worker("voices"),
        lambda: site.stand_in("everything"),
    )
    (recording := tmp_path / "me.wav").write_bytes(saved(hum(3, 16_000)))
    async with playground(gateway.url, path="/docs") as page:
        speech = await open_route(page, "post", "/v1/audio/speech")
        await execute(speech, 401)
        await page.get_by_role("button", name="Authorize", exact=True).click()
        await page.locator(".modal-ux input").fill("sesame")
        await page.keyboard.press("Enter")
        await page.get_by_role("button", name="Close").click()
        await speech.locator(".examples-select select").select_option("As flac")
        reply = await execute(speech)
        await expect(reply).to_contain_text("content-type: audio/flac")
        await expect(reply.locator("audio")).to_have_js_property("readyState", 4)

        transcription = await open_route(page, "post", "/v1/audio/transcriptions")
        await field(transcription, "file").set_input_files(recording)
        await field(transcription, "response_format").select_option("verbose_json")
        await field(transcription, "timestamp_granularities").select_option(["segment", "word"])
        await expect(await execute(transcription)).to_contain_text('"words"')

        upload = await open_route(page, "post", "/v1/audio/voices")
        await field(upload, "speaker_embedding").fill("[1, 2]")
        await expect(await execute(upload)).to_contain_text('"embedding_dim": 2')
        await field(upload, "speaker_embedding").fill("")
        await field(upload, "audio_sample").set_input_files(recording)
        voice = await (await execute(upload)).inner_text()
        assert '"mime_type": "audio/wav"' in voice
        assert "ref_text" not in voice  # Swagger UI fills a field that has no example with a word.
        await execute(await open_route(page, "delete", "/v1/audio/voices/{name}"))
        await screenshot(page, "api-reference")

"""Tours of the playground in a browser. Its sound and image panels are tested with those models' stacks.

An interrupted conversation is in e2e/test_agents.py, whose thinker has a long answer to interrupt.
"""

import asyncio
import re
import signal

import numpy as np
import pytest
from playwright.async_api import expect

from tests.support.browser import panel_of, playground, saved_by, screenshot, seed_requests, tabs_of, unlock
from tests.support.default_stack import serve_default_stack
from tests.support.processes import STAND_INS, Site, in_parallel
from tests.support.recordings import hum, said, saved
from tests.support.sound import read_wav

pytestmark = pytest.mark.slow
QUESTION = "What is the capital of France?"
NAME = "<img src=x onerror=alert(1)> & Zoë?"


@pytest.fixture
def stack(tmp_path):
    """Each test has its own stack, since one of them adds a model."""
    with Site(tmp_path) as site:
        site.front, *_ = in_parallel(
            lambda: site.gateway("--api-key", "sesame"),
            lambda: site.worker("voices"),
            lambda: site.stand_in("tone"),
        )
        yield site


async def test_the_page_asks_for_a_key_and_streams_speech_by_keyboard_on_a_phone_in_dark_mode(stack):
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark", "is_mobile": True}
    async with playground(stack.front.url, **phone) as page:
        await unlock(page, "wrong")
        await expect(page.get_by_text("That key was not accepted.")).to_be_visible()
        await unlock(page, "sesame")
        assert await tabs_of(page) == ["Speak", "Voices", "Workers"]
        await expect(page.get_by_role("tab", name="Speak")).to_be_focused()

        await page.keyboard.press("Tab")
        await page.keyboard.press("Control+A")
        await page.keyboard.insert_text("one " + "slow " * 300)
        await page.keyboard.press("Control+Enter")
        await expect(page.locator("#first-audio")).to_contain_text(" ms")
        assert 0 < await page.evaluate("played.length") < 300
        await screenshot(page, "phone-dark")
        await page.keyboard.press("Escape")
        await expect(page.get_by_text("Stopped.")).to_be_visible()

        await page.keyboard.press("Shift+Tab")
        await page.keyboard.press("ArrowLeft")
        await expect(page.get_by_role("row").filter(has_text="tone")).to_contain_text("0 / 64")
        await screenshot(page, "phone-workers")
        for _ in range(3):
            await page.keyboard.press("ArrowRight")
            assert await page.evaluate("document.documentElement.scrollWidth") == 360
        assert await page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 21, 20)"


async def test_a_failure_shows_and_voices_are_uploaded_recorded_used_and_deleted(stack, tmp_path):
    (sample := tmp_path / "me.wav").write_bytes(saved(hum(3, 48_000), 48_000))
    async with playground(stack.front.url, microphone=sample) as page:
        await unlock(page, "sesame")
        speak = await panel_of(page, "Speak")
        # When a stream is cut, Chromium may drop the error event that came just before.
        midway = re.compile("The model failed|cut off before the end")
        for text, words in (
            ("fail", "The model failed"),
            ("runaway", "did not stop"),
            ("slow slow fail", midway),
        ):
            await speak.get_by_label("Text").fill(text)
            await speak.get_by_role("button", name="Speak").click()
            await expect(speak.locator("output.failed")).to_contain_text(words)
            await expect(speak.get_by_text("Save")).to_have_count(0)

        voices = await panel_of(page, "Voices")
        await expect(voices.get_by_text("No running model clones")).to_be_visible()
        await voices.get_by_label("A recording of").set_input_files(sample)
        for name in (NAME, "Recorded"):
            await voices.get_by_label("Name", exact=True).fill(name)
            await voices.get_by_label("consent").fill("Mine")
            if name == "Recorded":
                await voices.get_by_role("button", name="Record", exact=True).click()
                await expect(voices.get_by_text("Recording…")).to_be_visible()
                await asyncio.sleep(3)  # This is the length of the recording.
                await voices.get_by_role("button", name="Finish").click()
                await expect(voices.locator("output")).to_have_text("Recorded.")
            await voices.get_by_role("button", name="Add the voice").click()
            await expect(voices.locator("output")).to_have_text(f"Added {name}.")
        await screenshot(page, "voices")

        await asyncio.to_thread(stack.stand_in, "mimic")  # The page must notice the new worker.
        await expect(voices.get_by_text("No running model clones")).to_be_hidden()
        await panel_of(page, "Speak")
        await speak.get_by_label("Model").select_option("mimic")
        await speak.get_by_label("Voice").select_option(NAME)
        await speak.get_by_role("button", name="Speak").click()
        await expect(speak.get_by_text("Save")).to_be_visible()

        await panel_of(page, "Voices")
        page.on("dialog", lambda dialog: dialog.accept())
        await voices.get_by_role("button", name=f"Delete {NAME}").click()
        await expect(voices.locator("bdi")).to_have_text(["Recorded"])


@pytest.mark.real_weights
async def test_the_page_talks_speaks_transcribes_and_chats_on_the_default_stack(site, http, tmp_path):
    stack = serve_default_stack(site)
    (question := tmp_path / "question.wav").write_bytes(saved(np.pad(said(QUESTION), 16_000)))
    async with playground(stack.url, microphone=question, device_scale_factor=1.5) as page:
        await seed_requests(page, "/v1/audio/speech", "/v1/chat/completions")
        assert await tabs_of(page) == ["Talk", "Speak", "Voices", "Transcribe", "Chat", "Workers"]
        await expect(page.locator("#state")).to_have_text("4 models running")
        talk = page.get_by_role("tabpanel", name="Talk")
        await talk.get_by_role("button", name="Talk").click()
        await expect(talk.locator(".user")).to_contain_text("capital of France")
        await expect(talk.locator(".assistant")).to_have_text(re.compile(r"\w+ \w+"))
        delay = await talk.get_by_text(re.compile("^Delay")).inner_text()
        assert float(delay.split()[1]) > 0.5  # It includes the silence that ends the turn.
        await screenshot(page, "talk")
        await talk.get_by_role("button", name="Hang up").click()

        await page.evaluate("played.length = 0")
        speak = await panel_of(page, "Speak")
        await speak.get_by_role("button", name="Speak").click()
        await expect(speak.locator("#words")).to_have_text(await speak.get_by_label("Text").input_value())
        samples, rate = read_wav(await saved_by(speak.get_by_text("Save")))
        assert len(samples) / rate == pytest.approx(sum(await page.evaluate("played")))
        assert samples.max() > 0.1
        await screenshot(page, "speak")

        site.spawn([*STAND_INS, "untimed", "--nats", stack.nats], "Serving", fork=True)
        await speak.get_by_label("Model").select_option("untimed")
        await speak.get_by_label("Text").fill("One two")
        for is_aligned, words in ((False, ""), (True, "One two")):
            await speak.get_by_label("Light up the words").set_checked(is_aligned)
            await speak.get_by_role("button", name="Speak").click()
            await expect(speak.get_by_text("Save")).to_be_visible()
            await expect(speak.locator("#words")).to_have_text(words)
        await screenshot(page, "aligned")

        transcribe = await panel_of(page, "Transcribe")
        await transcribe.get_by_label("A recording").set_input_files(question)
        await transcribe.get_by_role("button", name="Transcribe").click()
        await expect(transcribe.get_by_role("listitem")).to_have_text(
            [re.compile(r"0:0[01]What .* France\?")]
        )
        await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        await transcribe.get_by_role("button", name="Copy").click()
        await expect(transcribe.locator("output")).to_have_text("Copied.")
        assert await page.evaluate("navigator.clipboard.readText()") == QUESTION
        for name in ("text", "SRT", "VTT"):
            form = {"files": {"file": question.read_bytes()}, "data": {"response_format": name.lower()}}
            expected = await http.post(f"{stack.url}/v1/audio/transcriptions", **form)
            assert await saved_by(transcribe.get_by_text(f"Save as {name}")) == expected.content
        await screenshot(page, "transcribe")

        chat = await panel_of(page, "Chat")
        await chat.get_by_label("Message").fill(QUESTION)
        await page.evaluate("played.length = 0")
        await chat.get_by_role("button", name="Send").click()
        await expect(chat.locator(".assistant")).to_have_text(re.compile(r"\w+ \w+"))
        await page.wait_for_function("() => played.length")
        await screenshot(page, "chat")

        await panel_of(page, "Talk")
        await talk.get_by_role("button", name="Talk").click()
        await expect(talk.locator("output")).to_have_text("Listening…")
        stack.signal(signal.SIGTERM)
        await expect(talk.locator("output.failed")).to_be_visible()
        await expect(talk.get_by_role("button", name="Talk")).to_be_visible()

"""With models that cost nothing. The tests of each real model's stack use its panel too."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.support.browser import panel_of, playground, screenshot, tabs_of
from tests.support.processes import Site
from tests.support.recordings import hum, saved

NAME = "<img src=x onerror=alert(1)> & Zoë?"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("playground")) as site:
        site.worker("voices")
        site.stand_in("tone")
        site.front = site.gateway("--api-key", "sesame")
        yield site


async def unlock(page):
    await page.get_by_label("API key").fill("sesame")
    await page.keyboard.press("Enter")


async def test_by_keyboard_on_a_dark_phone_it_asks_for_a_key_and_plays_speech_as_it_comes(stack):
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark", "is_mobile": True}
    async with playground(stack.front.url, **phone) as page:
        await page.get_by_label("API key").fill("wrong")
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("That key was not accepted.")).to_be_visible()
        await unlock(page)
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
        await unlock(page)
        speak = await panel_of(page, "Speak")
        for text, words in (("fail", "The model failed"), ("slow slow fail", "cut off before the end")):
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
                await asyncio.sleep(3)
                await voices.get_by_role("button", name="Finish").click()
                await expect(voices.locator("output")).to_have_text("Recorded.")
            await voices.get_by_role("button", name="Add the voice").click()
            await expect(voices.locator("output")).to_have_text(f"Added {name}.")
        await screenshot(page, "voices")

        await asyncio.to_thread(stack.stand_in, "mimic")  # the page follows the stack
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

"""The playground's panels under impatient hands, on one stack of stand-ins behind an API key."""

import signal
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import expect

from omnibus.protocol.requests.voices import MAX_SAMPLE_BYTES
from omnibus.transcripts import MAX_FILE_BYTES
from tests.support.browser import PHONE, open_tab, open_window, panel_of, saved_by, screenshot, unlock
from tests.support.processes import Site, in_parallel, sync_http
from tests.support.recordings import hum, saved
from tests.support.sound import read_wav

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
KEY = "sesame"
STACK = '[pipelines.talker]\ntranscriber = "everything"\nthinker = "everything"\ntts = "everything"\n'
# This counts what can be heard: the open audio contexts, and the audio elements that play.
SOUNDS = """[
  contexts.filter((context) => context.state !== "closed").length,
  [...document.querySelectorAll("audio")].filter((audio) => !audio.paused).length,
]"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("panels")) as site:
        (site.folder / "stack.toml").write_text(STACK)
        site.front, site.models, *_ = in_parallel(
            lambda: site.gateway("--api-key", KEY),
            lambda: site.stand_in("everything"),
            lambda: site.worker("talker", "--stack", site.folder / "stack.toml"),
            lambda: site.stand_in("untimed"),
            lambda: site.worker("voices"),
        )
        async with open_window() as site.window:
            await site.window.new_page()  # This tab keeps the window open.
            yield site


@asynccontextmanager
async def unlocked(stack):
    async with open_tab(stack.window, stack.front.url) as page:
        await unlock(page, KEY)
        yield page


def button(panel, name):
    return panel.get_by_role("button", name=name, exact=True)


def wav_file(content):
    return {"name": "a.wav", "mimeType": "audio/wav", "buffer": content}


async def until(page, expression, value):
    await page.wait_for_function(f"(value) => `${{{expression}}}` === `${{value}}`", arg=value)


async def send(chat, text):
    """Send a message, and return the texts in its request."""
    await chat.get_by_label("Message").fill(text)
    async with chat.page.expect_request("**/v1/chat/completions") as request:
        await chat.page.keyboard.press("Enter")
    return [(each["role"], each["content"]) for each in (await request.value).post_data_json["messages"]]


async def test_a_chats_request_has_the_turns_on_the_screen_and_an_empty_message_cancels_nothing(stack):
    async with unlocked(stack) as page:
        chat = await panel_of(page, "Chat")
        lines = chat.get_by_role("log").locator("p")
        with stack.models.holding():  # The text is whole, but its speech is still arriving.
            await send(chat, "Please hold on")
            await page.keyboard.press("Enter")
            await expect(lines).to_have_text(["Please hold on"] * 2)
            await expect(button(chat, "Stop")).to_be_visible()
            first = [("user", "Please hold on"), ("assistant", "Please hold on")]
            assert await send(chat, "Two") == [*first, ("user", "Two")]
        await expect(button(chat, "Stop")).to_be_hidden()

        await button(chat, "New chat").click()
        await page.route("**/v1/chat/completions", lambda _: None, times=2)  # These get no answer.
        await send(chat, "Taken back")
        await button(chat, "Stop").click()
        await expect(chat.get_by_label("Message")).to_have_value("Taken back")
        await send(chat, "One")
        assert await send(chat, "Two") == [("user", "One"), ("user", "Two")]
        await expect(lines).to_have_text(["One", "Two", "Two"])


async def test_a_long_chat_keeps_its_controls_and_its_last_line_in_view_on_a_phone(stack):
    async with unlocked(stack) as page:
        await page.set_viewport_size(PHONE)
        chat = await panel_of(page, "Chat")
        await chat.get_by_label("Speak the answer").uncheck()
        for text in ("A long question. " * 30, "w" * 300, "The end"):
            await send(chat, text)
            await expect(chat.locator(".assistant").last).to_have_text(text)
        await screenshot(page, "phone-chat")
        await expect(page.get_by_role("tab", name="Chat")).to_be_in_viewport(ratio=1)
        await expect(chat.locator(".assistant").last).to_be_in_viewport(ratio=0.9)
        for control in await chat.locator("input, select, button:visible").all():
            await expect(control).to_be_in_viewport(ratio=1)

        await page.set_viewport_size(PHONE | {"height": 340})  # This is what a keyboard leaves.
        for part in (chat.locator(".assistant").last, chat.get_by_label("Message"), button(chat, "Send")):
            await expect(part).to_be_in_viewport(ratio=0.9)
        await screenshot(page, "phone-keyboard")
        assert await page.evaluate("document.documentElement.scrollWidth") == 360

        await button(chat, "New chat").click()
        await page.evaluate("scrollTo(0, 0)")
        await send(chat, "A log that grows. " * 30)
        await expect(chat.locator(".assistant")).to_contain_text("A log that grows.")
        await expect(button(chat, "Send")).to_be_in_viewport(ratio=0.9)


async def test_one_thing_sounds_at_a_time_and_stopped_speech_can_be_saved(stack):
    async with unlocked(stack) as page:
        speak = await panel_of(page, "Speak")
        await speak.get_by_label("Model").select_option("everything")
        await speak.get_by_label("Text").fill("word " * 240)
        await button(speak, "Speak").click()
        await expect(speak.locator("audio")).to_be_visible()
        assert await page.evaluate(SOUNDS) == [1, 0]
        await speak.locator("audio").press("Space")
        await until(page, SOUNDS, [0, 1])

        chat = await panel_of(page, "Chat")
        await send(chat, "word " * 240)
        await until(page, SOUNDS, [1, 0])
        sound = await panel_of(page, "Sound")
        await button(sound, "Make the sound").click()
        await sound.locator("audio").evaluate("(audio) => Object.assign(audio, { loop: true }).play()")
        await until(page, SOUNDS, [0, 1])
        await button(await panel_of(page, "Voices"), "Record").click()
        await until(page, SOUNDS, [0, 0])

        await panel_of(page, "Speak")
        await speak.get_by_label("Text").fill("one two three occupy")  # This speech never ends.
        for _ in range(2):  # A run that another replaces leaves nothing to save.
            await button(speak, "Speak").click()
            await expect(speak.locator("#words")).to_contain_text("three")
        await button(speak, "Stop").click()
        await expect(speak.locator("output")).to_have_text("Stopped.")
        samples, rate = read_wav(await saved_by(speak.get_by_role("link", name="Save")))
        assert 0.5 < len(samples) / rate <= 1.01 and samples.max() > 0.1


async def test_words_light_up_as_they_are_said_and_again_in_the_player(stack):
    words = ["One", "x<y", "three", "four"]
    async with unlocked(stack) as page:
        speak = await panel_of(page, "Speak")
        await speak.get_by_label("Model").select_option("everything")
        lit = speak.locator("[aria-current]")
        await speak.get_by_label("Text").fill(" ".join([*words, *["more"] * 240]))
        await button(speak, "Speak").click()
        await expect(lit).to_have_text("more")
        await expect(speak.locator("audio")).to_be_visible()
        await screenshot(page, "words")
        await speak.locator("audio").evaluate("(audio) => audio.play().then(() => audio.pause())")
        for index, word in enumerate(words):  # Each word takes a quarter of a second.
            await speak.locator("audio").evaluate("(audio, at) => (audio.currentTime = at)", index / 4 + 0.1)
            await expect(lit).to_have_text(word)


async def test_a_model_that_times_no_words_speaks_with_no_transcriber_to_time_them(stack):
    async with unlocked(stack) as page:
        speak = await panel_of(page, "Speak")
        await speak.get_by_label("Model").select_option("untimed")
        await expect(speak.get_by_label("Light up the words")).to_be_hidden()
        await button(speak, "Speak").click()
        await expect(speak.get_by_role("link", name="Save")).to_be_visible()


async def test_there_is_one_microphone_and_every_way_out_releases_it(stack):
    async with unlocked(stack) as page:
        live = "microphones.map((stream) => stream.active)"
        for name, start, cancel in (
            ("Talk", "Talk", "Hang up"),
            ("Voices", "Record", "Cancel"),
            ("Transcribe", "Record", "Cancel"),
        ):
            await page.evaluate("microphones.length = 0")
            panel = await panel_of(page, name)
            await button(panel, start).dblclick()
            await until(page, live, [True])
            await button(panel, cancel).click()
            await until(page, live, [False])

            await button(panel, start).click()
            await until(page, live, [False, True])
            await screenshot(page, f"recording-{name}")
            await panel_of(page, "Workers")
            await until(page, live, [False, False])

            await panel_of(page, name)
            await page.evaluate(
                "() => { window.permission = new Promise((allow) => (window.allow = allow)) }"
            )
            await button(panel, start).click()
            await button(panel, cancel).click()
            await expect(panel.locator("output")).to_have_text("Stopped.")
            await page.evaluate("allow()")
            await until(page, live, [False, False, False])


async def test_a_voice_is_replaced_only_after_asking(stack):
    def consents():
        reply = sync_http.get(
            f"{stack.front.url}/v1/audio/voices", headers={"Authorization": f"Bearer {KEY}"}
        )
        return [voice["consent"] for voice in reply.json()["uploaded_voices"]]

    async def add(name, consent):
        await voices.get_by_label("A recording of").set_input_files(wav_file(saved(hum())))
        await voices.get_by_label("Name", exact=True).fill(name)
        await voices.get_by_label("consent").fill(consent)
        await button(voices, "Add the voice").dblclick()

    async with unlocked(stack) as page:
        voices = await panel_of(page, "Voices")
        await add("Zoë", "first")
        await expect(voices.locator("output")).to_have_text("Added Zoë.")
        await add(" ZOE\u0308 ", "second")  # Playwright dismisses the question.
        await expect(voices.locator("output")).to_have_text("Kept the old Zoë.")
        assert consents() == ["first"]
        page.once("dialog", lambda dialog: dialog.accept())
        await button(voices, "Add the voice").click()
        await expect(voices.locator("output")).to_have_text("Replaced Zoë.")
        assert consents() == ["second"]


async def test_a_refusal_gives_the_limit_in_mb_and_no_field_of_the_api(stack, tmp_path):
    async def upload(panel, size):
        (file := tmp_path / f"{size}.wav").write_bytes(bytes(size))
        await panel.get_by_label("A recording").set_input_files(file)
        await panel.locator(".go").click()
        return panel.locator("output")

    async with unlocked(stack) as page:
        transcribe = await panel_of(page, "Transcribe")
        await expect(await upload(transcribe, MAX_FILE_BYTES + 1)).to_contain_text("The limit is 25 MB.")
        await upload(transcribe, MAX_FILE_BYTES)
        await expect(transcribe.get_by_role("link", name="Save as text")).to_be_visible()

        voices = await panel_of(page, "Voices")
        await voices.get_by_label("Name", exact=True).fill("Large")
        await voices.get_by_label("consent").fill("Mine")
        await expect(await upload(voices, MAX_SAMPLE_BYTES + 1)).to_contain_text("The limit is 10 MB.")
        output = await upload(voices, MAX_SAMPLE_BYTES)
        await expect(output).to_contain_text("wav")  # The server takes this size, but cannot read the file.
        await expect(output).not_to_contain_text("audio_sample")

        sound = await panel_of(page, "Sound")
        await sound.get_by_label("Steps", exact=True).fill("99999")
        await button(sound, "Make the sound").click()
        await expect(sound.locator("output")).to_contain_text("Steps: ")


async def test_the_header_says_when_the_gateway_is_frozen_and_the_tabs_wait(stack):
    async with unlocked(stack) as page:
        chat = await panel_of(page, "Chat")
        stack.front.signal(signal.SIGSTOP)
        try:
            await expect(page.locator("#state.failed")).to_have_text("The gateway does not answer")
            await expect(button(chat, "Send")).to_be_disabled()
            await chat.get_by_label("Message").fill("Still here")
            await page.keyboard.press("Control+Enter")
            await expect(chat.locator(".user")).to_have_count(0)
            await screenshot(page, "frozen")
        finally:
            stack.front.signal(signal.SIGCONT)
        await button(chat, "Send").click()
        await expect(chat.locator(".assistant")).to_have_text("Still here")
        await expect(page.locator("#state")).to_have_text("3 models running")

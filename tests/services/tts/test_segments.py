"""The text that a frame model is given for each segment, with its tags and its language."""

from dataclasses import replace

from omnibus_services.engine.runner.speech_engine import SpeechEngine
from tests.support.families import each_kind, having
from tests.support.speaking import synthesize, watch
from tests.support.tts_internals import adapter_of
from tests.support.tts_stages import fresh_stage, short_request


async def collect_segments(monkeypatch, kind, text):
    """Speak one frame of each segment of an English text, and return the segments as the model got them."""
    stage, real = fresh_stage(kind), SpeechEngine.speak

    def speak_one_frame(engine, utterance, *rest):
        return real(engine, replace(utterance, limit=1), *rest)

    monkeypatch.setattr(SpeechEngine, "speak", speak_one_frame)
    utterances = watch(monkeypatch, adapter_of(stage), "utterance")
    await synthesize(stage, short_request(kind, input=text, language="en", max_new_tokens=None))
    return [segment for _, _, segment in utterances]


@each_kind(having("tagged_text"))
async def test_numbers_are_written_out_around_a_models_tags_and_never_in_them(monkeypatch, kind):
    segments = await collect_segments(monkeypatch, kind, f"Take 2 {kind.tagged_text} of **3**.")
    assert segments == [f"Take two {kind.tagged_text} of three."]


@each_kind(having("lasting_tags"))
async def test_a_lasting_tag_carries_over_to_later_segments_until_the_next_one(monkeypatch, kind):
    first, second, third = kind.lasting_tags
    sentences = [f"{tags}And {'on and ' * 30}on." for tags in (first, second + kind.passing_tag, "", third)]
    segments = await collect_segments(monkeypatch, kind, " ".join(sentences))
    assert segments == [sentences[0], sentences[1], second + sentences[2], sentences[3]]


@each_kind(having("any_language"))
async def test_a_model_of_any_language_takes_the_code_of_a_rare_one(kind):
    assert (await synthesize(fresh_stage(kind), short_request(kind, language="uk"))).frames == 3

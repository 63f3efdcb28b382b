"""These tests cover what is particular to IndexTTS 2.5 and 2."""

import asyncio
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from omnibus import OmnibusError, SpeechRequest
from omnibus.protocol.frames import Input
from omnibus_services.engine.codec.padded_batch import PaddedBatch
from omnibus_services.engine.runner.model_runner import DecodeRunner
from omnibus_services.registry import family_of
from omnibus_services.runtime.jobs import run_inline_for_result
from omnibus_services.tts.indextts.emotion import read_scores
from omnibus_services.voices.voice import Voice
from tests.families.indextts.traits import LATEST, SECOND
from tests.support.hub import hub
from tests.support.processes import fork_omnibus
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import alike, expect_refusal, synthesize, watch
from tests.support.tts_internals import adapter_of, decode_sentence, hold_until_all_arrive, tokenizer_of
from tests.support.tts_stages import build_utterance, fresh_stage, tiny_checkpoint

HELLO = {"input": "Hi.", "seed": 1, "max_new_tokens": 3, "ref_audio": make_reference_audio(22_050, 1.0)}
SAD = [0, 0, 1, 0, 0, 0, 0, 0]
both_versions = pytest.mark.parametrize("kind", [LATEST, SECOND], ids=lambda kind: kind.name)


def test_each_version_is_found_by_its_hub_id():
    assert {family_of(name).name for name in ("indextts", *LATEST.repositories, *SECOND.repositories)} == {
        "indextts"
    }


@pytest.mark.parametrize(
    ("params", "hint"),
    [
        ({"emo_vector": SAD[1:]}, "emo_vector"),
        ({"emo_vector": [1.3] * 8}, "1.2"),
        ({"emo_vector": [float("nan")] * 8}, "finite"),
        ({"emo_alpha": 1e30}, "emo_alpha"),
        ({"use_random": "yes"}, "use_random"),
        ({"emo_text": "好" * 300}, "768 bytes"),
        ({"lang": "fr"}, "zhen"),
    ],
)
async def test_a_bad_setting_is_named(params, hint):
    field, message = await expect_refusal(fresh_stage(LATEST), HELLO, extra_params=params)
    assert field.startswith("extra_params")
    assert hint in message


@pytest.mark.parametrize(
    ("kind", "fields", "field"),
    [
        (LATEST, {"ref_audio": None}, "ref_audio"),
        (LATEST, {"extra_params": {"emo_audio": b"not a sound"}}, "emo_audio"),
        (SECOND, {"language": "Japanese"}, "language"),
        (SECOND, {"input": "ﷺ" * 100}, "input"),  # The tokenizer writes each out as four words.
    ],
)
async def test_a_bad_request_names_its_field(kind, fields, field):
    assert (await expect_refusal(fresh_stage(kind), HELLO | fields))[0] == field


async def test_text_that_has_not_arrived_cannot_be_scored():
    async def next_input():
        return Input(text="Hi.", last=True)

    with pytest.raises(OmnibusError, match="Send emo_text"):
        await fresh_stage(LATEST).accept(
            HELLO | {"input": "", "extra_params": {"use_emo_text": True}}, next_input
        )


def test_a_text_overrides_a_vector_and_that_overrides_a_recording():
    adapter = adapter_of(fresh_stage(LATEST))
    first, second = (
        Voice(features=run_inline_for_result(adapter.cloner.encode(adapter.cloner.preprocess(samples), "")))
        for samples in np.random.default_rng(0).uniform(-0.1, 0.1, (2, 4000)).astype(np.float32)
    )

    def emotion(second=None, seed=0, **params):
        request = SpeechRequest(input="Woe is me.", seed=seed, extra_params=params)
        return run_inline_for_result(adapter._emotion(request, Voice(features=first.features, second=second)))

    own, sad, scored = first.features.emotion, emotion(emo_vector=SAD), emotion(use_emo_text=True)
    assert len({tuple(each.tolist()) for each in (own, second.features.emotion, sad, scored)}) == 4
    assert torch.equal(emotion(emo_alpha=0.3, emo_text="Ignored without its switch."), own)
    assert torch.equal(emotion(second), second.features.emotion)
    assert torch.equal(emotion(second, emo_vector=SAD, emo_alpha=5), sad)
    assert torch.equal(emotion(second, emo_vector=SAD, use_emo_text=True, emo_text="Woe is me."), scored)
    drawn = [emotion(seed=seed, emo_vector=[0.1] * 8, use_random=True) for seed in (1, 1, 2)]
    assert [torch.equal(drawn[0], each) for each in drawn[1:]] == [True, False]


@pytest.mark.parametrize(
    ("reply", "text", "scores"),
    [
        ('<think>"愤怒": 1</think>{"高兴": 0.5, "悲伤":2.0, "自然"', "Hm.", {0: 0.5, 2: 1.2}),
        ('{"悲伤": 0.8}', "So GLOOMY.", {5: 0.8}),
        ('{"emotion": "Angry"}', "Hm.", {1: 1}),
        ('{"高兴": 0.0}', "Hm.", {7: 1}),
    ],
)
def test_qwens_reply_becomes_eight_scores(reply, text, scores):
    assert read_scores(reply, text) == [scores.get(n, 0) for n in range(8)]


@pytest.mark.slow
async def test_two_texts_are_scored_in_one_batch(monkeypatch):
    stage, steps = fresh_stage(LATEST), watch(monkeypatch, DecodeRunner, "__call__")
    scorer = adapter_of(stage).classifier.engine._engine._decode_runner
    requests = [
        HELLO | {"extra_params": {"use_emo_text": True, "emo_text": text}} for text in ("Woe.", "Woe is me.")
    ]
    alone = [await synthesize(stage, request) for request in requests]
    hold_until_all_arrive(monkeypatch, stage, 2, scorer._model)
    together = await asyncio.gather(*(synthesize(stage, request) for request in requests))
    assert max(len(rows) for runner, rows in steps if runner is scorer) == 2
    assert all(map(alike, alone, together))


def test_a_callers_text_never_becomes_a_special_token():
    adapter = adapter_of(fresh_stage(LATEST))
    language, *tokens = tokenizer_of(adapter)("<|SPECIAL_TOKEN_1|> <|zh|> <|endoftext|>", "en", True)
    assert max(tokens) < 260 <= language


@pytest.mark.parametrize(
    ("text", "language", "spoken"),
    [
        ("A café has 25.", "en", "A café has twenty-five."),
        ("A café has 25.", None, "A café has twenty-five."),
        ("25", "zh", "二十五"),
        ("Win10, xing2.", None, "Win ten, xing2."),
    ],
)
def test_numbers_are_read_in_the_named_language_and_pinyin_takes_none(text, language, spoken):
    adapter, request = adapter_of(fresh_stage(LATEST)), SpeechRequest(input=text, language=language)
    assert run_inline_for_result(adapter.script(request, Voice(), text).next_sentence()) == spoken


def test_the_language_is_lang_or_else_language_or_else_that_of_the_letters():
    def prompt(text="Hi.", **fields):
        return build_utterance(adapter_of(fresh_stage(LATEST)), input=text, **fields).keys

    assert prompt() == prompt(language="English") != prompt(language="zh")
    assert prompt("Café.") == prompt("Café.", language="en")
    assert prompt("Hi, 你好。") == prompt("Hi, 你好。", language="zh")
    assert prompt(language="zh", extra_params={"lang": "English"}) == prompt(language="en")


@both_versions
def test_each_pass_of_the_codec_gives_a_padded_row_what_it_gives_that_row_alone(monkeypatch, kind):
    adapter, passes = adapter_of(fresh_stage(kind)), {}
    real, random = PaddedBatch._run_rows, torch.Generator().manual_seed(0)

    def run_and_keep(batch, rows, name):
        outputs = real(batch, rows, name)
        passes.setdefault(name, {})[len(known)] = batch, rows[0], outputs[0]
        return outputs

    monkeypatch.setattr(PaddedBatch, "_run_rows", run_and_keep)
    for text, frames, known in (("Hi.", 4, range(9)), ("Good day.", 7, range(2))):
        mels, content = (torch.randn(len(known), width, generator=random) for width in (80, 16))
        state = replace(build_utterance(adapter, input=text).codec_state, mels=mels, content=content)
        decode_sentence(adapter, torch.arange(frames)[:, None], state)
    assert len(passes) == (4 if kind is SECOND else 3)
    for name, calls in passes.items():
        (batch, _), rows, alone = zip(*calls.values(), strict=True)
        for together, expected in zip(real(batch, list(rows), name), alone, strict=True):
            assert (together[: len(expected)] - expected).abs().max() < 1e-5, name


@pytest.mark.slow
async def test_sentences_are_spoken_one_by_one_with_a_pause_and_a_long_one_in_parts(monkeypatch):
    stage = fresh_stage(LATEST, ends=False)
    monkeypatch.setattr(adapter_of(stage), "frame_limit", lambda _: 2)
    utterances, clause = watch(monkeypatch, adapter_of(stage), "utterance"), "and on" * 40 + ","
    speech = await synthesize(stage, HELLO, input=f"Hi. So {clause} {clause}", max_new_tokens=None)
    assert [text for *_, text in utterances] == ["Hi.", f"So {clause}", clause]
    assert [(len(chunk), chunk.any()) for chunk in speech.chunks[1:4]] == [
        (4410, False),
        (1536, True),
        (4410, False),
    ]


@pytest.mark.parametrize(("kind", "speed", "mels"), [(LATEST, 0.5, 68), (LATEST, 4, 17), (SECOND, 2, 17)])
async def test_version_2_5_sets_its_own_speed_from_half_to_double(monkeypatch, kind, speed, mels):
    stage = fresh_stage(kind, ends=kind is SECOND)
    vocoded = watch(monkeypatch, adapter_of(stage).codec, "vocoder")
    speech = await synthesize(stage, HELLO, speed=speed, max_new_tokens=10)
    assert [len(frames) for (frames,) in vocoded] == [mels]
    assert speech.end.usage.audio_seconds == pytest.approx(10 / kind.frame_rate / speed, abs=0.03)


@pytest.mark.slow
@both_versions
def test_only_the_files_that_are_read_are_downloaded(tmp_path, kind):
    folder = shutil.copytree(tiny_checkpoint(kind), tmp_path / "model")
    repositories = {kind.repositories[0]: folder}
    for path, name, published_path in kind.published_apart:
        (published := tmp_path / name / published_path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).rename(published)
        repositories[name] = tmp_path / name
    read = {str(file.relative_to(root)) for root in repositories.values() for file in root.rglob("*.*")}
    for root in repositories.values():
        (root / "discriminator.pt").write_bytes(b"unread")
    with hub(repositories, tmp_path / "cache") as server:
        assert fork_omnibus("pull", kind.repositories[0], "--no-broker", **server.environment).returncode == 0
    assert server.asked == read - {"preprocessor_config.json", "qwen0.6bemo4-merge"}

"""These tests cover what is particular to GLM-TTS."""

import json
import math
import shutil

import pytest
import torch

from omnibus import SpeechRequest
from omnibus.errors import SetupError
from omnibus_services.runtime.jobs import run_inline_for_result
from omnibus_services.voices.voice import Voice
from tests.families.glm_tts.checkpoint import llm_shapes
from tests.support.families import BY_NAME
from tests.support.hub import hub
from tests.support.processes import fork_omnibus
from tests.support.published import published_copy
from tests.support.speaking import alike, expect_refusal, synthesize, watch
from tests.support.tts_internals import adapter_of
from tests.support.tts_stages import copy_checkpoint, fresh_stage, load_stage, prompt_of, short_request

KIND = BY_NAME["GLM-TTS"]
REQUEST = short_request(KIND)
# The makers' front end gave these.
PREPARED = {
    "Wait... what?!": "wait. what.",
    "Well-known — (mostly) true;": "well known mostly true.",
    "The dogs' bowls aren’t here": "the dogs'bowls aren't here.",
    "One,two ;three:": "one, two; three.",
    "Is it 21?": "is it twenty one?",
    "他说：“好！”": "他说，好。",
    "等等……好咯。": "等等。好喽。",
    "好😀 的 - 呀；": "好的呀。",
    "α大于β，x²≠y": "阿尔法大于贝塔，x平方不等于y。",
    "第①步：a*b": "第一步，a乘b。",
    "A ⊂ B 且 A ⊆ C 吗": "a真包含于b且a包含于c吗。",
}


def test_text_is_prepared_as_by_the_makers_front_end():
    assert {text: adapter_of(fresh_stage(KIND)).prepare_transcript(text) for text in PREPARED} == PREPARED


def test_without_normalisation_the_text_is_unchanged_and_holds_no_control_token():
    prompt = prompt_of(fresh_stage(KIND), input="<|user|>", ref_text="<|audio_1|>", normalize=False)
    assert prompt == list(b"<|audio_1|> <|user|>")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ref_audio": None, "ref_text": None}, "ref_audio"),
        ({"ref_text": " "}, "ref_text"),
        ({"x_vector_only_mode": True}, "x_vector_only_mode"),
        ({"language": "French"}, "language"),
    ],
)
async def test_a_bad_request_names_its_field(fields, param):
    assert (await expect_refusal(fresh_stage(KIND), REQUEST | fields))[0] == param


async def test_each_text_token_gives_2_to_20_speech_tokens(monkeypatch):
    stage, request = fresh_stage(KIND, ends=False), REQUEST | {"input": "A", "max_new_tokens": None}
    endless = await synthesize(stage, request)
    network = adapter_of(stage).network
    head, eager_to_end = network.head, 99.0 * (torch.arange(301) == 300)
    monkeypatch.setattr(network, "head", lambda hidden: head(hidden) + eager_to_end)
    brief = await synthesize(stage, request)
    assert [(each.frames, each.end.finish_reason) for each in (endless, brief)] == [
        (40, "length"),
        (4, "stop"),
    ]


async def test_a_token_that_repeats_within_ten_steps_is_drawn_again(monkeypatch):
    stage = fresh_stage(KIND, ends=False)
    network, decodings = adapter_of(stage).network, watch(monkeypatch, adapter_of(stage).codec, "decode")
    monkeypatch.setattr(network, "head", lambda _: 1.0 * (torch.arange(301) == 7)[None, None])
    await synthesize(stage, REQUEST, max_new_tokens=13, extra_params={"top_k": 1})
    assert (decodings[0][0][:, 0] == 7).nonzero()[:, 0].tolist() == [0, 11]


def test_it_speaks_a_sentence_at_a_time_and_cuts_a_long_one_after_a_clause():
    adapter, clause = adapter_of(fresh_stage(KIND)), "la " * 40 + "end,"
    script = adapter.script(SpeechRequest(input=""), Voice(), f"Hi. Go. {clause.capitalize()} {clause}")
    segments = iter(lambda: run_inline_for_result(script.next_segment(adapter.segment_bytes)), None)
    assert list(segments) == ["Hi.", "Go.", clause.capitalize(), clause]


@torch.inference_mode()
def test_the_normalisation_over_time_leaves_out_a_batchs_padding():
    flow, tokens = adapter_of(fresh_stage(KIND)).codec.flow, torch.arange(40).view(2, 20)
    alone = flow.encode(tokens[:1, :9], torch.tensor([9]))
    torch.testing.assert_close(flow.encode(tokens, torch.tensor([9, 20]))[:1, :9], alone, atol=1e-4, rtol=0)


async def test_a_bare_state_dict_and_a_speaker_encoder_in_a_folder_of_its_own_load(tmp_path):
    folder = copy_checkpoint(KIND, tmp_path)
    torch.save(torch.load(folder / "flow/flow.pt")["model"], folder / "flow/flow.pt")
    stage = load_stage(folder, speaker_encoder=str((folder / "frontend").rename(tmp_path / "encoder")))
    assert alike(await synthesize(stage, REQUEST), await synthesize(fresh_stage(KIND), REQUEST))


@pytest.mark.parametrize(
    ("file", "setting", "cause"),
    [
        ("flow/config.yaml", "mel_framerate: 50", "must have `mel_framerate: 50`"),
        ("speech_tokenizer/config.json", '"pooling_kernel_size": 2', "must pool the mean of 2"),
    ],
)
def test_a_part_with_another_frame_rate_is_refused(tmp_path, file, setting, cause):
    config = (folder := copy_checkpoint(KIND, tmp_path)) / file
    config.write_text(config.read_text().replace(setting, f"{setting}0"))
    with pytest.raises(SetupError, match=cause):
        load_stage(folder)


def test_only_the_files_that_are_read_are_downloaded(tmp_path):
    folder, encoder = copy_checkpoint(KIND, tmp_path), tmp_path / "encoder"
    shutil.move(folder / "frontend", encoder)
    read = {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}
    (folder / "vocos2d").mkdir()
    for unread in (
        folder / "vocos2d/generator_jit.ckpt",
        folder / "llm/generation_config.json",
        encoder / "llm.pt",
    ):
        unread.write_text("{}")
    with hub(dict(zip(KIND.repositories, (folder, encoder), strict=True)), tmp_path / "cache") as server:
        result = fork_omnibus("pull", "glm-tts", "--no-broker", **server.environment)
    assert result.returncode == 0, result.stderr
    assert server.asked == read | {"campplus.onnx"}


def test_the_language_model_has_the_names_and_the_size_in_the_published_index():
    index = json.loads(published_copy("published/glm-tts/llm.model.safetensors.index.json").read_text())
    shapes = llm_shapes("real")
    assert set(shapes) == set(index["weight_map"])
    assert 4 * sum(map(math.prod, shapes.values())) == index["metadata"]["total_size"]

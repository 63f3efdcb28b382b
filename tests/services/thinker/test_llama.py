import json

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from omnibus import Client, OmnibusError
from omnibus.errors import SetupError
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from tests.support.checkpoints import tiny_chat


def load_stage(source, **options):
    return family_of(str(source)).load(ModelSpec("thinker", str(source), "cpu", options=options), Client())


async def answer(stage, content, **fields):
    request = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 16}
    *frames, end = [frame async for frame in await stage.accept(request | fields, None)]
    return (
        [token for frame in frames for token in frame.token_ids],
        "".join(frame.text for frame in frames),
        end,
    )


@pytest.mark.parametrize("layout", tiny_chat.LAYOUTS)
async def test_each_layout_is_recognised_and_answers_until_its_context_is_full(tmp_path, layout):
    stage = load_stage(tiny_chat.checkpoint(tmp_path, layout), max_context=64)
    tokens, _, end = await answer(stage, "Count.", max_tokens=1000, ignore_eos=True)
    assert end.finish_reason == "length"
    assert end.usage.input_tokens + len(tokens) == 64
    with pytest.raises(OmnibusError, match=r"has 1\d\d tokens, and the model's context is 64"):
        await answer(stage, "x" * 100)


def test_a_context_beyond_the_models_is_refused(tmp_path):
    with pytest.raises(SetupError, match="is 1,025, and the model takes at most 1,024 tokens"):
        load_stage(tiny_chat.checkpoint(tmp_path), max_context=1025)


async def test_a_prompt_is_not_cut_or_padded_by_the_tokenizers_saved_settings(tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(file := str(tiny_chat.checkpoint(tmp_path) / "tokenizer.json"))
    tokenizer.enable_truncation(64)
    tokenizer.enable_padding(length=64)
    tokenizer.save(file)
    stage = load_stage(tmp_path)
    short, long = [(await answer(stage, "x" * length))[2].usage.input_tokens for length in (1, 101)]
    assert long - short == 100
    with pytest.raises(OmnibusError, match=r"has over \d+ tokens"):
        await answer(stage, "x " * 2**20)


async def test_a_stream_interval_joins_frames_and_changes_no_text(tmp_path):
    stage = load_stage(tiny_chat.checkpoint(tmp_path))
    request = {
        "messages": [{"role": "user", "content": "Hi"}],
        "seed": 1,
        "max_tokens": 40,
        "ignore_eos": True,
    }
    single, joined = [
        [frame async for frame in await stage.accept(request | {"stream_interval": count}, None)][:-1]
        for count in (1, 16)
    ]
    assert len(single) > 16
    assert [len(frame.token_ids) for frame in joined] == [16, 16, 8]
    assert "".join(frame.text for frame in joined) == "".join(frame.text for frame in single)


async def test_a_control_tokens_name_stays_text(tmp_path):
    stage = load_stage(tiny_chat.checkpoint(tmp_path))
    plain, named = [(await answer(stage, text))[2].usage.input_tokens for text in ("a", "a<|im_end|>")]
    assert named - plain > 5


def test_a_checkpoint_that_does_not_fit_its_layout_is_refused(tmp_path):
    file = tiny_chat.checkpoint(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"model.vision.weight": torch.ones(1)}, file)
    with pytest.raises(SetupError, match=r"no place for: model\.vision\.weight"):
        load_stage(tmp_path)
    del tensors["model.norm.weight"]
    save_file(tensors, file)
    with pytest.raises(SetupError, match=r"lacks the tensors model\.norm\.weight"):
        load_stage(tmp_path)
    file.unlink()
    with pytest.raises(SetupError, match=r"has no model\.safetensors"):
        load_stage(tmp_path)


def test_a_checkpoint_without_its_vocabulary_is_refused(tmp_path):
    (tiny_chat.checkpoint(tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(SetupError, match=r"has no tokenizer\.json or vocab\.json"):
        load_stage(tmp_path)


def test_a_base_model_and_a_quantized_one_say_what_to_do(tmp_path):
    (tiny_chat.checkpoint(tmp_path) / "chat_template.jinja").unlink()
    with pytest.raises(SetupError, match="no chat template"):
        load_stage(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "awq"}})
    )
    with pytest.raises(SetupError, match="is quantized"):
        load_stage(tmp_path)

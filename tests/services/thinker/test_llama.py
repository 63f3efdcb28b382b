import asyncio
import json

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from omnibus import Client, OmnibusError
from omnibus.errors import SetupError
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.llama.files import REPOSITORY
from tests.support.checkpoints import tiny_chat
from tests.support.hardware import each_device
from tests.support.texts import EIGHT, PARAGRAPH


def stage_of(source, device="cpu", dtype=None, **options):
    return family_of(str(source)).load(
        ModelSpec("thinker", str(source), device, dtype, options=options), Client()
    )


async def answer(stage, content, **fields):
    request = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 16}
    *frames, end = [frame async for frame in await stage.accept(request | fields, None)]
    return (
        [token for frame in frames for token in frame.token_ids],
        "".join(frame.text for frame in frames),
        end,
    )


@pytest.mark.real_weights
@each_device
async def test_in_float32_its_tokens_are_those_of_transformers_alone_and_in_a_batch(device):
    questions = [*EIGHT[:3], PARAGRAPH * 2, "Hi", "Répète : 你好 🙂"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    model, expected = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32), []
    for question in questions:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=16)[
            0, inputs["input_ids"].shape[1] :
        ].tolist()
        expected.append((tokens, tokenizer.decode(tokens, skip_special_tokens=True)))
    stage = stage_of(REPOSITORY, device, "float32")
    assert (await answer(stage, questions[0]))[:2] == expected[0]
    together = await asyncio.gather(*(answer(stage, question) for question in questions))
    assert [result[:2] for result in together] == expected
    assert [end.finish_reason for *_, end in together[3:5]] == ["length", "stop"]


@pytest.mark.parametrize("layout", tiny_chat.LAYOUTS)
async def test_each_layout_is_recognised_and_answers_until_its_context_is_full(tmp_path, layout):
    stage = stage_of(tiny_chat.checkpoint(tmp_path, layout), max_context=64)
    tokens, _, end = await answer(stage, "Count.", max_tokens=1000, ignore_eos=True)
    assert (end.finish_reason, end.usage.input_tokens + len(tokens)) == ("length", 64)
    with pytest.raises(OmnibusError, match=r"has 1\d\d tokens, and the model's context is 64"):
        await answer(stage, "x" * 100)


async def test_a_prompt_is_not_cut_or_padded_as_the_checkpoints_training_was(tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(file := str(tiny_chat.checkpoint(tmp_path) / "tokenizer.json"))
    tokenizer.enable_truncation(64)
    tokenizer.enable_padding(length=64)
    tokenizer.save(file)
    stage = stage_of(tmp_path)
    short, long = [(await answer(stage, "x" * length))[2].usage.input_tokens for length in (1, 101)]
    assert long - short == 100
    with pytest.raises(OmnibusError, match=r"has over \d+ tokens"):
        await answer(stage, "x " * 2**20)


async def test_a_control_tokens_name_stays_text(tmp_path):
    stage = stage_of(tiny_chat.checkpoint(tmp_path))
    plain, named = [(await answer(stage, text))[2].usage.input_tokens for text in ("a", "a<|im_end|>")]
    assert named - plain > 5


def test_a_checkpoint_that_does_not_fit_its_layout_is_refused(tmp_path):
    file = tiny_chat.checkpoint(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"model.vision.weight": torch.ones(1)}, file)
    with pytest.raises(SetupError, match=r"no place for: model\.vision\.weight"):
        stage_of(tmp_path)
    del tensors["model.norm.weight"]
    save_file(tensors, file)
    with pytest.raises(SetupError, match=r"lacks the tensors model\.norm\.weight"):
        stage_of(tmp_path)
    file.unlink()
    with pytest.raises(SetupError, match=r"has no model\.safetensors"):
        stage_of(tmp_path)


def test_a_checkpoint_without_its_vocabulary_is_refused(tmp_path):
    (tiny_chat.checkpoint(tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(SetupError, match=r"has no tokenizer\.json or vocab\.json"):
        stage_of(tmp_path)


def test_a_base_model_and_a_quantized_one_say_what_to_do(tmp_path):
    (tiny_chat.checkpoint(tmp_path) / "chat_template.jinja").unlink()
    with pytest.raises(SetupError, match="no chat template"):
        stage_of(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "awq"}})
    )
    with pytest.raises(SetupError, match="is quantized"):
        stage_of(tmp_path)

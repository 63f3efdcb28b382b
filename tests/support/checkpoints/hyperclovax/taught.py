"""A whole tiny checkpoint whose thinker has learnt a few replies by heart."""

import io
import json
import re

import numpy as np
import soundfile
import torch
import transformers
from safetensors.torch import load_file, save_file

from omnibus import ChatRequest
from omnibus_services.omni.hyperclovax import thinker
from omnibus_services.omni.hyperclovax.prompt import IMAGE_TOOL_CALL, read_aloud_fields
from omnibus_services.runtime.jobs import run_inline_for_result
from omnibus_services.spec import ModelSpec
from tests.support.checkpoints.hyperclovax import decoders
from tests.support.checkpoints.hyperclovax.thinker import thinker as untaught

_LLAMA = "model.language_model."
UNITS = [list(range(start, start + 60)) for start in (100, 300, 500, 700, 900)]
CODES = [1 + n % 9 for n in range(729)]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}},
    }
]


def tone():
    soundfile.write(
        file := io.BytesIO(), 0.5 * np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000), 16_000, format="WAV"
    )
    return file.getvalue()


def _speech(text, units, **speaker):
    codes = "".join(f"<|audio{unit:04}|>" for unit in units)
    return (
        f"<assistant_transcript>{text}</assistant_transcript>\n<audio_decoder_call>\n"
        f"<speaker_info>{json.dumps(speaker)}</speaker_info>\n"
        f"<discrete_audio><|discrete_audio_start|>{codes}<|discrete_audio_end|></discrete_audio></audio_decoder_call>"
    )


def _asks(content, modalities, **more):
    return {"messages": [{"role": "user", "content": content}], "modalities": modalities} | more


_ROWS = "".join(f"<|vision{code:05}|>" + "<|vision_eol|>" * (n % 27 == 26) for n, code in enumerate(CODES))
_PICTURE = f"<|vision_ratio_1:1|>{_ROWS}<|vision_eof|><|discrete_image_end|>"
_BOTH = (
    _speech("Look. ", UNITS[1])
    + f"{IMAGE_TOOL_CALL}{_PICTURE}</arg_value>\n</tool_call>"
    + _speech("A dog.", UNITS[2])
)
_CALL = "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>7</arg_value>\n"
_CALL += "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"
_ENDLESS = (
    _PICTURE.replace("vision0000", "vision0001")
    + "</arg_value>\n</tool_call>"
    + _speech("La.", [7, 8, 9] * 9)
)
LESSONS = [
    (
        _asks([{"type": "input_audio", "input_audio": {"data": tone()}}], ["text", "audio"]),
        "<user_transcript>Beep.</user_transcript>\n"
        + _speech("That is a tone.", UNITS[0], is_ref_audio=True),
    ),
    (_asks("Show and tell.", ["text", "audio", "image"]), _BOTH),
    (_asks("Be a man.", ["text"]), "\n</think>\n\n" + _speech("Hello.", UNITS[3], gender="male")),
    (
        _asks("Go on and on.", ["text", "audio", "image"]),
        IMAGE_TOOL_CALL + _ENDLESS.rpartition("<|discrete_audio_end")[0],
    ),
    (_asks("A dog.", ["image"]), _PICTURE[: _PICTURE.index("<|vision00005")]),
    (_asks("Be a man.", ["text", "audio"]), _speech("Hello.", UNITS[3], gender="male")),
    (
        read_aloud_fields("Good day.", None) | {"modalities": ["audio"]},
        _speech("Good day.", UNITS[4], gender="m"),
    ),
    (read_aloud_fields("Never.", None) | {"modalities": ["audio"]}, "No."),
    (_asks("Add 2 and 2.", ["text"]), "Two twos.\n</think>\n\nFour."),
    (_asks("Is it warm?", ["text"], tools=TOOLS), f"\n</think>\n\n{_CALL}"),
]


def llama_of(folder):
    config = transformers.LlamaConfig(**json.loads((folder / "config.json").read_text())["text_config"])
    saved, llama = load_file(folder / "model.safetensors"), transformers.LlamaForCausalLM(config)
    llama.load_state_dict(
        {name.removeprefix(_LLAMA): t for name, t in saved.items() if name.startswith(_LLAMA)}
    )
    return llama


def prompt_of(model, fields):
    request = ChatRequest.parse(fields)
    return run_inline_for_result(
        model.build_prompt(model.tokenize_prompt(model.render(request)), model.load_media(request))
    )


def embedded(llama, prompt, more=()):
    hidden = llama.model.embed_tokens(torch.tensor([*prompt.tokens, *more]))
    for item in prompt.media:
        hidden[item.start : item.start + len(item.embeddings)] = item.embeddings.clone()
    return hidden[None]


def _teach(folder):
    model = thinker.load(ModelSpec("pupil", str(folder), "cpu", "float32", stage="thinker"))
    llama, lessons = llama_of(folder), []
    for fields, reply in LESSONS:
        whole = not reply.endswith("|>")  # one that stops at a code goes on as another does
        lessons.append((prompt_of(model, fields), model.template.tokenize(reply + "<|im_end|>" * whole)))
    # Only the words and codes that it has seen compete, and the others count as one, which is quick.
    known = torch.tensor(sorted({token for _, reply in lessons for token in reply}))
    head = torch.nn.Parameter(torch.zeros(len(known) + 1, llama.config.hidden_size))
    optimizer = torch.optim.Adam([head, *llama.model.parameters()], 1e-2, betas=(0.8, 0.95))
    for _ in range(300):
        optimizer.zero_grad()
        worst = 0
        for prompt, reply in lessons:
            hidden = llama.model(inputs_embeds=embedded(llama, prompt, reply[:-1])).last_hidden_state[
                0, -len(reply) :
            ]
            answers = torch.searchsorted(known, torch.tensor(reply))
            losses = torch.nn.functional.cross_entropy(hidden @ head.T, answers, reduction="none")
            forced = torch.tensor(
                [token == model.vocabulary.row_end or token == model.vocabulary.grid_end for token in reply]
            )
            (losses[~forced].sum() / 100).backward()
            worst = max(worst, losses[~forced].max().item())
        if worst < 0.2:
            break
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1)
        optimizer.step()
    assert worst < 0.2, "it has not learnt them"
    llama.lm_head.weight.data[:] = head.data[-1]
    llama.lm_head.weight.data[known] = head.data[:-1]
    taught = {_LLAMA + name: tensor for name, tensor in llama.state_dict().items()}
    saved = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(saved | taught, folder / "model.safetensors", {"format": "pt"})
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1}))


def checkpoint(folder):
    texts = [text for _, reply in LESSONS for text in re.split(r"<\|.*?\|>", reply)]
    _teach(untaught(folder, texts))
    return decoders.image_decoder(decoders.audio_decoder(folder), depths=(1, 1), heads=1)

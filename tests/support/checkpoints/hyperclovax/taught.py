"""A whole tiny checkpoint, whose thinker is trained to give a few fixed replies."""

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
from tests.support.checkpoints.hyperclovax.thinker import thinker as write_thinker
from tests.support.checkpoints.training import memorize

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
        whole = not reply.endswith("|>")  # A reply that ends in a code is only the start of one.
        lessons.append((prompt_of(model, fields), model.template.tokenize(reply + "<|im_end|>" * whole)))
    # To keep the softmax small, all tokens that occur in no reply share the head's last row.
    known = torch.tensor(sorted({token for _, reply in lessons for token in reply}))
    head = torch.nn.Parameter(torch.zeros(len(known) + 1, llama.config.hidden_size))
    replies = torch.tensor([token for _, reply in lessons for token in reply])
    # The engine's masks force these two tokens, so the model need not predict them.
    is_free = (replies != model.vocabulary.row_end) & (replies != model.vocabulary.grid_end)
    targets = torch.searchsorted(known, replies[is_free])

    def predict(prompt, reply):
        output = llama.model(inputs_embeds=embedded(llama, prompt, reply[:-1]), use_cache=False)
        return output.last_hidden_state[0, -len(reply) :]

    def compute_losses():
        hidden = torch.cat([predict(*lesson) for lesson in lessons])[is_free]
        return torch.nn.functional.cross_entropy(hidden @ head.T, targets, reduction="none")

    memorize([head, *llama.model.parameters()], compute_losses, learning_rate=1e-2)
    llama.lm_head.weight.data[:] = head.data[-1]
    llama.lm_head.weight.data[known] = head.data[:-1]
    taught = {_LLAMA + name: tensor for name, tensor in llama.state_dict().items()}
    saved = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(saved | taught, folder / "model.safetensors", {"format": "pt"})
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1}))


def checkpoint(folder):
    texts = [text for _, reply in LESSONS for text in re.split(r"<\|.*?\|>", reply)]
    _teach(write_thinker(folder, texts))
    # With patches of 2x2 latents, an image has a quarter of the tokens, and a step takes a tenth of the time.
    return decoders.image_decoder(decoders.audio_decoder(folder), depths=(1, 1), heads=1, patchify=True)

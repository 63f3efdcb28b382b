"""Runs the models with a delay pattern in the makers' code, with transformers 5.0.0.

It needs OpenMOSS/MOSS-TTS at 58b20a0 with its submodule, and OpenMOSS/MOSS-TTSD at 20dbb4f, on PYTHONPATH.
Those lack the form of TTSD's prompt, which comes from mlx-audio, and VoiceGenerator's rules for text.
"""

import json

import soundfile
import torch
from safetensors.torch import load_file

from tests.parity.loading import one_by_one, plain_torchaudio

_PENALTIES = {"MOSS-TTSD-v1.0": 1.1, "MOSS-VoiceGenerator": 1.1, "MOSS-SoundEffect": 1.2}
_CHAT_TEMPLATE = (
    "<|im_start|>{{ messages[0].role }}\n{{ messages[0].content }}<|im_end|>\n"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
_REAL_DELAY_TOKEN = 151_662


def load_strictly(network, config, folder):
    settings = json.loads((folder / "config.json").read_text())
    model = network(config(**{key: value for key, value in settings.items() if key != "model_type"}))
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model.float().eval()


def load_codec(folder):
    from moss_audio_tokenizer import modeling_moss_audio_tokenizer as codec

    return load_strictly(
        codec.MossAudioTokenizerModel, codec.MossAudioTokenizerConfig, folder / "audio_tokenizer"
    )


def read_clip(path):
    return torch.from_numpy(soundfile.read(path, dtype="float32")[0])[None]


def speaker(folder):
    plain_torchaudio()
    from generation_utils import normalize_text
    from mlx_audio.tts.models.moss_tts.processor import UserMessage as MessageWithScene
    from moss_tts_delay.modeling_moss_tts import MossTTSDelayConfig, MossTTSDelayModel
    from moss_tts_delay.processing_moss_tts import MossTTSDelayProcessor, UserMessage
    from transformers import PreTrainedTokenizerFast

    model = load_strictly(MossTTSDelayModel, MossTTSDelayConfig, folder)
    config = model.config
    spare = max(_REAL_DELAY_TOKEN + 1 - config.language_config.vocab_size, 0)
    config.language_config.vocab_size += spare

    def widen(head, inputs, logits):
        """`generate` bars the end from its first step by an id of the real vocabulary."""
        last = torch.nn.functional.pad(logits[:, -1:], (0, spare), value=-torch.inf)
        if logits.shape[1] > 1:
            last[..., config.audio_assistant_delay_slot_token_id] = -torch.inf
        return last

    model.lm_heads[0].register_forward_hook(widen)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), chat_template=_CHAT_TEMPLATE
    )
    processor = MossTTSDelayProcessor(tokenizer, codec := load_codec(folder), config)
    decode = codec.decode  # The processor asks for chunks that are longer than a tiny codec's window.
    codec.decode = lambda *codes, **options: decode(*codes, **options | {"chunk_duration": None})

    def message(request):
        clips = [read_clip(request[key]) for key in ("ref_audio", "ref_audio_2") if key in request]
        codes = [processor.encode_audios_from_wav([clip], 24_000, config.n_vq)[0] for clip in clips] or None
        text, instructions, language = map(request.get, ("input", "instructions", "language"))
        match folder.name:
            case "MOSS-TTSD-v1.0":
                return MessageWithScene(normalize_text(text), codes, include_scene=True).to_dict()
            case "MOSS-VoiceGenerator":
                return UserMessage(text, instruction=instructions)
            case "MOSS-SoundEffect":
                tokens = int(12.5 * request["duration_seconds"])
                return processor.build_user_message(tokens=tokens, ambient_sound=request["ambient_sound"])
        return processor.build_user_message(text, codes, instructions, language=language)

    def speak(request):
        # A trained model opens its answer with this token by itself, and ends it after one speech.
        opening = torch.tensor([[[config.audio_start_token_id] + [config.audio_pad_code] * config.n_vq]])
        prompt = torch.cat([processor([[message(request)]])["input_ids"], opening], 1)
        ((_, rows),) = model.generate(
            prompt,
            torch.ones(prompt.shape[:2], dtype=torch.bool),
            request["max_new_tokens"] + config.n_vq - 1,
            text_temperature=0,
            audio_temperature=0,
            audio_repetition_penalty=_PENALTIES.get(folder.name, 1),
        )
        tokens = [*rows[:, 0].tolist(), config.audio_end_token_id]
        rows = rows[tokens.index(config.audio_start_token_id) : tokens.index(config.audio_end_token_id) + 1]
        return processor.decode([(0, rows)])[0].audio_codes_list[0].clamp(-1, 1)

    return one_by_one(speak), "OpenMOSS/MOSS-TTS 58b20a0"

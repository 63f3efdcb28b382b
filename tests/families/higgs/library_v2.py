"""Runs transformers' model, processor and codec, on the messages that the makers' own script prepares.

A clone of boson-ai/higgs-audio at f04f5df must be on PYTHONPATH. The chat template is written out here.
"""

from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from safetensors.torch import load_file

from tests.parity.loading import check_layout, do_without, one_by_one, plain_torchaudio, sample_of

_TURN = (
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n<|audio_out_bos|>"
)


def codec_of(config, weights):
    from transformers import HiggsAudioV2TokenizerModel

    codec = HiggsAudioV2TokenizerModel(config).eval()
    codec.load_state_dict(weights)
    return codec


def prepare_messages(text):
    """Run the makers' command up to where it would generate, and return its system message and its text."""
    do_without("boson_multimodal", "langid", "jieba")
    from examples import generation

    client = MagicMock()
    client.generate.return_value = [0], 24_000, ""
    with patch.multiple(
        generation, HiggsAudioModelClient=lambda **_: client, Message=SimpleNamespace, sf=MagicMock()
    ):
        generation.main(["--transcript", text, "--device", "none"], standalone_mode=False)
    given = client.generate.call_args.kwargs
    return given["messages"][0].content, given["chunked_text"][0]


def speaker(folder):
    plain_torchaudio()
    import transformers as hf

    model = hf.HiggsAudioV2ForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32, use_text_head=True
    )
    check_layout(model.state_dict(), load_file(folder / "model.safetensors"))
    codec = codec_of(
        hf.AutoConfig.from_pretrained(folder / "audio_tokenizer"),
        load_file(folder / "audio_tokenizer/model.safetensors"),
    )
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), pad_token="<|eot_id|>"
    )
    processor = hf.HiggsAudioV2Processor(
        hf.DacFeatureExtractor(sampling_rate=24_000, hop_length=1), tokenizer, codec
    )

    # A trained model ends each codebook by itself, a step before this processor would make it.
    delays = hf.models.higgs_audio_v2.generation_higgs_audio_v2.HiggsAudioV2DelayPatternLogitsProcessor
    made = delays.__init__

    def strict(self, **given):
        made(self, **given)
        self.eos_delay_pattern = torch.tensor([[1, 1, 2, 3, 4, 5, 6, 7]])

    delays.__init__ = strict

    def speak(request):
        (system, spoken), samples = prepare_messages(request["input"]), None
        text = f"<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n{system}<|eot_id|>"
        if "ref_audio" in request:
            text += _TURN.format(request["ref_text"]) + "<|AUDIO_OUT|><|audio_eos|><|eot_id|>"
            samples = [sample_of(request)]
        inputs = processor(text + _TURN.format(spoken), samples, return_tensors="pt")
        greedy = request.get("extra_params", {}).get("temperature") == 0
        sampling = {"do_sample": False} if greedy else {"do_sample": True, "top_k": 50, "top_p": 0.95}
        # `generate` takes these from the checkpoint's settings alone.
        model.generation_config.ras_win_len = None if greedy else 7
        model.generation_config.ras_win_max_num_repeat = 2
        return processor.decode(
            model.generate(**inputs, max_new_tokens=request["max_new_tokens"] + 8, **sampling)
        )

    return one_by_one(speak), "transformers, boson-ai/higgs-audio"

"""A tiny multi-speaker voice with random weights, exported from Piper's own training code."""

import json

import torch
from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP
from piper.train.vits.models import SynthesizerTrn

SPEAKERS = {"first": 0, "Second": 1, "third": 2}


class _Exported(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, ids, lengths, scales, sid):
        noise, length, noise_w = scales[0], scales[1], scales[2]
        return self.network.infer(ids, lengths, sid, noise, length, noise_w)[0].unsqueeze(1)


def export_voice(path):
    torch.manual_seed(0)
    sizes = {"inter_channels": 32, "hidden_channels": 32, "filter_channels": 32, "gin_channels": 16}
    encoder = {"n_heads": 2, "n_layers": 1, "kernel_size": 3, "p_dropout": 0}
    decoder = {
        "resblock": "2",
        "resblock_kernel_sizes": (3, 5, 7),
        "resblock_dilation_sizes": ((1, 2), (2, 6), (3, 12)),
        "upsample_rates": (8, 8, 4),
        "upsample_initial_channel": 128,
        "upsample_kernel_sizes": (16, 16, 8),
    }
    network = SynthesizerTrn(256, 513, 32, **sizes, **encoder, **decoder, n_speakers=len(SPEAKERS)).eval()
    network.dec.remove_weight_norm()
    with torch.no_grad():
        for weight in network.flow.parameters():
            weight.normal_(0, 0.1)  # The initial flow is the identity, which would hide a wrong context.
        network.dec.conv_post.weight *= 10  # This makes it as loud as speech.
    example = (
        torch.randint(1, 100, (1, 50)),
        torch.tensor([50]),
        torch.tensor([0.667, 1, 0.8]),
        torch.tensor([0]),
    )
    torch.onnx.export(
        _Exported(network).eval(),
        example,
        path,
        dynamo=False,
        opset_version=15,
        input_names=["input", "input_lengths", "scales", "sid"],
        output_names=["output"],
        dynamic_axes={
            "input": {0: "batch", 1: "phonemes"},
            "input_lengths": {0: "batch"},
            "output": {0: "batch", 2: "time"},
        },
    )
    config = {
        "audio": {"sample_rate": 16_000},
        "espeak": {"voice": "en-us"},
        "inference": {"length_scale": 2},  # A phoneme then lasts about as many frames as in a real voice.
        "num_symbols": 256,
        "num_speakers": len(SPEAKERS),
        "speaker_id_map": SPEAKERS,
        "phoneme_id_map": DEFAULT_PHONEME_ID_MAP,
    }
    path.with_suffix(".onnx.json").write_text(json.dumps(config))

"""Small checkpoints in the real layouts, written by diffusers' own `save_pretrained`."""

import string

import diffusers
import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model_state_dict
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.checkpoints.weights import drawn

RATE = 44_100
# These are the solver's settings in stabilityai/stable-audio-open-1.0.
SOLVER = {
    "solver_order": 2,
    "prediction_type": "v_prediction",
    "sigma_data": 1.0,
    "sigma_schedule": "exponential",
}


def t5_tokenizer(limit):
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *string.punctuation]
    return transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=limit)


def t5_encoder(**widths):
    widths = widths or {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    return drawn(transformers.T5EncoderModel(transformers.T5Config(vocab_size=128, **widths)))


def clip_parts():
    letters = sorted(ByteLevel.alphabet())
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: number for number, word in enumerate(words)}
    config = transformers.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=len(words) - 2,
        eos_token_id=len(words) - 1,
    )
    return {
        "tokenizer": transformers.CLIPTokenizer(vocabulary, [], model_max_length=77),
        "text_encoder": drawn(transformers.CLIPTextModel(config)),
    }


def stable_audio_of(text_encoder, transformer, vae):
    width = transformer.config.cross_attention_input_dim
    return diffusers.StableAudioPipeline(
        vae=drawn(vae),
        text_encoder=text_encoder,
        projection_model=drawn(
            diffusers.StableAudioProjectionModel(text_encoder.config.d_model, width, 0, 512)
        ),
        tokenizer=t5_tokenizer(128),
        transformer=drawn(transformer),
        scheduler=diffusers.CosineDPMSolverMultistepScheduler(**SOLVER),
    )


def stable_audio(layers=2, heads=4):
    """Build a narrow pipeline that has the real length, sample rate and strides."""
    transformer = diffusers.StableAudioDiTModel(
        in_channels=4,
        out_channels=4,
        num_layers=layers,
        attention_head_dim=8,
        num_attention_heads=heads,
        num_key_value_attention_heads=heads // 2,
        cross_attention_dim=16,
        cross_attention_input_dim=32,
        global_states_input_dim=64,
        time_proj_dim=8,
    )
    vae = diffusers.AutoencoderOobleck(
        encoder_hidden_size=8,
        decoder_channels=4,
        decoder_input_channels=4,
        channel_multiples=[1, 1, 2, 2, 4],
    )
    return stable_audio_of(t5_encoder(), transformer, vae)


def stable_audio_at_real_width(layers):
    """The classes' defaults are the published model's, and its text encoder is T5-base."""
    text_encoder = t5_encoder(d_model=768, d_kv=64, d_ff=3072, num_layers=12, num_heads=12)
    transformer = diffusers.StableAudioDiTModel(num_layers=layers)
    return stable_audio_of(text_encoder, transformer, diffusers.AutoencoderOobleck())


def image_vae(**settings):
    """Build a VAE that scales by eight, as the real ones do."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return drawn(diffusers.AutoencoderKL(block_out_channels=[8] * 4, norm_num_groups=4, **blocks, **settings))


def stable_diffusion():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
        norm_num_groups=8,
    )
    return diffusers.StableDiffusionPipeline(
        vae=image_vae(),
        unet=drawn(unet),
        scheduler=diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
        **clip_parts(),
    )


def flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    )
    return diffusers.FluxPipeline(
        # FLUX warms up at 1024x1024, where the VAE's attention would be most of the cost.
        vae=image_vae(shift_factor=0.1, scaling_factor=0.4, mid_block_add_attention=False),
        transformer=drawn(transformer),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        tokenizer_2=t5_tokenizer(512),
        text_encoder_2=t5_encoder(),
        **clip_parts(),
    )


def pixart():
    """Its pipeline has only the older kind of step callback."""
    transformer = diffusers.PixArtTransformer2DModel(
        sample_size=32,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        cross_attention_dim=16,
        caption_channels=32,
        use_additional_conditions=False,
    )
    scheduler = diffusers.DPMSolverMultistepScheduler()
    return diffusers.PixArtSigmaPipeline(
        t5_tokenizer(512), t5_encoder(), image_vae(), drawn(transformer), scheduler
    )


def save_lora(make, folder, seed):
    """Save a LoRA of the denoiser and of the text encoder, as diffusers' training scripts do."""
    pipeline, layers = make(), {}
    denoiser = "unet" if "unet" in pipeline.components else "transformer"
    for part, targets in ((denoiser, ["to_q", "to_v"]), ("text_encoder", ["q_proj", "v_proj"])):
        network = getattr(pipeline, part)
        network.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=targets))
        layers[f"{part}_lora_layers"] = get_peft_model_state_dict(drawn(network, seed))
    pipeline.save_lora_weights(folder, **layers)
    return folder


def saved(pipeline, folder):
    pipeline.save_pretrained(folder)
    return folder


def reference(folder, **settings):
    """Load the checkpoint with diffusers' own pipeline."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **settings)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def assert_rounded(pixels, exact):
    """`exact` is diffusers' `output_type="np"`. Midway between two levels, either will do."""
    assert pixels.shape == exact.shape
    assert np.abs(pixels / 255 - exact).max() <= 0.5 / 255 + 1e-5


def generator(seed):
    return torch.Generator().manual_seed(seed)

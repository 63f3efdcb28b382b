"""Finds a Covo-Audio checkpoint on disk or downloads it, and finds the files that its user must bring."""

from pathlib import Path

from pydantic import Field

from omnibus.errors import SetupError
from omnibus_services.checkpoints import checkpoint_folder
from omnibus_services.hub import Checkpoint
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import FrameOptions

REPOSITORY = "tencent/Covo-Audio-Chat"
DECODER, STATISTICS = "token2wav/model.pt", "token2wav/global_mean_var.npy"
CONFIG, SYSTEM_PROMPT, DEFAULT_VOICE = "config.json", "system_prompt.txt", "prompt"
VOICE_FILES = ("prompt_token.npy", "prompt_latent.npy", "speaker_embed.npy")
_ADVICE = (
    "Covo-Audio's licence keeps its decoder's config, its prompt and its voice out of Omnibus. "
    "Make the folder that docs/models/covo-audio.md describes, and name it as decoder_dir."
)


class Options(FrameOptions):
    max_context: int = Field(default=4096, ge=256)
    # This holds what its authors publish only with their code. The default is the checkpoint's `token2wav`.
    decoder_dir: Path | None = None


def fetch(spec: ModelSpec) -> Path:
    source = REPOSITORY if spec.source == "covo-audio" else spec.source
    decoder_dir = Options.model_validate(spec.options).decoder_dir
    if decoder_dir and not decoder_dir.is_dir():
        raise SetupError(f"There is no folder {decoder_dir}. {_ADVICE}")
    extras, prefix = (Checkpoint(str(decoder_dir)), "") if decoder_dir else (Checkpoint(source), "token2wav/")
    for name in (CONFIG, SYSTEM_PROMPT, *(f"{DEFAULT_VOICE}/{name}" for name in VOICE_FILES)):
        extras.require(prefix + name, advice=_ADVICE)
    extras.fetch(extras.find(*(prefix + name for name in (CONFIG, SYSTEM_PROMPT, "*/*.npy"))))
    return checkpoint_folder(source, [DECODER], [STATISTICS])

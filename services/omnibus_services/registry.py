"""Lists the model families: how to recognise the checkpoints of each, and which package serves them.

A family's package has a light module, `files`, with `Options` and `fetch(spec)`, and a heavy module,
`adapter`, with `load(spec)`. Only the family's own worker imports `adapter`. A family with several stages has
a module named after each stage in place of `adapter`.

An installed package adds a family through an entry point in the group `omnibus.families`.
"""

import importlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from pydantic import BaseModel

from omnibus import Client
from omnibus.errors import SetupError, format_list
from omnibus.suggestions import closest_name, did_you_mean
from omnibus_services.checkpoints import PIPELINE_INDEX, loaded_bytes
from omnibus_services.hub import DownloadError, NoSuchFileError, cached_file, hub_file, record_fetched_files
from omnibus_services.runtime.device_threads import load_on_device_thread
from omnibus_services.runtime.service import Service
from omnibus_services.spec import ModelSpec, check_readable, explain_load_errors

TORCH_EXTRA = "the extra `torch`: pip install 'omnibus-serve[torch]'"
ENTRY_POINT_GROUP = "omnibus.families"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Family:
    name: str
    stages: tuple[str, ...]
    package: str
    # Sources that match this pattern belong to the family. With None, it has no short name either.
    hub_names: str | None = ""
    marker: str = ""  # This glob matches a file that identifies the family's checkpoints.
    marker_says: str = ""  # If this pattern is set, the marker is a JSON file whose text matches it.
    torch: bool = False  # The family needs the `torch` extra, and uses a GPU if there is one.
    # A family that is named after an architecture sets its default model's name here.
    default_model: str = ""
    makes_sounds: bool = False  # This TTS family's worker also serves the `audio-diffusion` stage.
    checkpoints: tuple[str, ...] = ()  # These sources belong to it too, and a mistyped name suggests them.

    @property
    def short_name(self) -> str:
        """Return the name that selects the family's default checkpoint, as in `omnibus serve NAME`."""
        return self.default_model or self.name

    @property
    def options(self) -> type[BaseModel]:
        schema: type[BaseModel] = importlib.import_module(f"{self.package}.files").Options
        return schema

    @property
    def installed(self) -> bool:
        return not self.torch or all(map(find_spec, ("torch", "transformers", "diffusers")))

    def fetch(self, spec: ModelSpec) -> None:
        """Check the spec, and download what is not yet on disk."""
        if not self.installed and spec.stage != "pipeline":
            raise SetupError(f"{spec.name} needs {TORCH_EXTRA}")
        self.pull(spec)

    def pull(self, spec: ModelSpec) -> None:
        """Do as `fetch` does, on a machine that need not be able to run the model."""
        with explain_load_errors(spec.source, f"a model of the {self.name} family"), _suggesting(spec.source):
            importlib.import_module(f"{self.package}.files").fetch(spec)

    def weight_bytes(self, spec: ModelSpec) -> int:
        """Fetch the model, and estimate what its weights take on a GPU, without loading them."""
        with record_fetched_files() as files:
            self.fetch(spec)
        itemsize = 4 if spec.dtype in ("float32", "float") else 2
        return sum(loaded_bytes(file, itemsize) for file in files)

    def load(self, spec: ModelSpec, client: Client) -> Service:
        """Return the service of the model's own stage."""
        return self.services(spec, client)[0]

    def import_modules(self, spec: ModelSpec) -> tuple[ModuleType, ModuleType]:
        """Fetch the model, and return the module that loads it and the module of its stage."""
        self.fetch(spec)  # This comes first, so that a mistake shows before the slow imports.
        # OpenMP threads spin while they wait for each other. A long spin halves a model's speed beside
        # another worker. No spin, which is what OpenMP falls back to when a second thread also has a team,
        # costs a quarter. So the spin is short, and one thread both loads the model and runs it.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
        stage = (spec.stage or self.stages[0]).replace("-", "_")
        with explain_load_errors(spec.source, f"a model of the {self.name} family"):
            module = importlib.import_module(f"{self.package}.{stage if spec.stage else 'adapter'}")
            return module, importlib.import_module(f"omnibus_services.{stage}.stage")

    def services(self, spec: ModelSpec, client: Client) -> list[Service]:
        """Load and warm up the model, and return its stage's services. A pipeline may have several."""
        module, stage = self.import_modules(spec)
        with explain_load_errors(spec.source, f"a model of the {self.name} family"):
            adapter, created = load_on_device_thread(
                lambda: (loaded := module.load(spec), stage.create_service(loaded, client))
            )
        services: list[Service] = created if isinstance(created, list) else [created]
        if self.makes_sounds:
            sounds = importlib.import_module("omnibus_services.audio_diffusion.stage")
            services.append(sounds.SoundsFromSpeech(adapter, created))
        for service in services if spec.stage else ():
            # This lets any caller tell when a stage is missing.
            service.capabilities["stages"] = list(self.stages)
        return services


_WHISPER_SIZES = (
    *(size + suffix for suffix in ("", ".en") for size in ("tiny", "base", "small", "medium")),
    *("large", "large-v2", "large-v3", "large-v3-turbo"),
)

# The first family that matches a checkpoint serves it.
FAMILIES = (
    Family(
        name="piper",
        stages=("tts",),
        package="omnibus_services.tts.piper",
        checkpoints=("rhasspy/piper-voices", "en_US-ljspeech-medium"),
        hub_names=r"[a-z]{2,3}_[A-Z]{2}-\w+-(x_low|low|medium|high)",
        marker="*.onnx.json",
    ),
    Family(
        name="kokoro",
        stages=("tts",),
        package="omnibus_services.tts.kokoro",
        checkpoints=("onnx-community/Kokoro-82M-v1.0-ONNX",),
        marker="voices/*.bin",
    ),
    Family(
        name="qwen3-tts",
        stages=("tts",),
        package="omnibus_services.tts.qwen3_tts",
        checkpoints=(
            "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice",
            "Qwen/Qwen3-TTS-12Hz-1.7B-Base",
            "Qwen/Qwen3-TTS-12Hz-1.7B-VoiceDesign",
            "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice",
            "Qwen/Qwen3-TTS-12Hz-0.6B-Base",
        ),
        hub_names=r"Qwen/Qwen3-TTS-12Hz-[\w.-]+",
        marker="config.json",
        marker_says=r'"model_type":\s*"qwen3_tts"',
        torch=True,
    ),
    Family(
        name="voxcpm2",
        stages=("tts",),
        package="omnibus_services.tts.voxcpm2",
        checkpoints=("openbmb/VoxCPM2",),
        marker="config.json",
        marker_says=r'"architecture":\s*"voxcpm2"',
        torch=True,
    ),
    Family(
        name="higgs-v2",
        stages=("tts",),
        package="omnibus_services.tts.higgs.v2",
        checkpoints=("bosonai/higgs-audio-v2-generation-3B-base", "bosonai/higgs-tts-2-3b-base"),
        marker="config.json",
        marker_says=r'"model_type":\s*"higgs_audio_v2"',
        torch=True,
    ),
    Family(
        name="higgs-v3",
        stages=("tts",),
        package="omnibus_services.tts.higgs.v3",
        checkpoints=("bosonai/higgs-audio-v3-tts-4b", "bosonai/higgs-tts-3-4b"),
        marker="config.json",
        marker_says=r'"model_type":\s*"higgs_multimodal_qwen3"',
        torch=True,
    ),
    Family(
        name="voxtral-tts",
        stages=("tts",),
        package="omnibus_services.tts.voxtral_tts",
        checkpoints=("mistralai/Voxtral-4B-TTS-2603",),
        marker="params.json",
        marker_says=r'"acoustic_transformer_args"',
        torch=True,
    ),
    Family(
        name="ming-tts",
        stages=("tts",),
        package="omnibus_services.tts.ming.dense",
        checkpoints=("inclusionAI/Ming-omni-tts-0.5B",),
        marker="config.json",
        marker_says=r'(?s)^(?=.*"ditar_config").*"model_type":\s*"dense"',
        torch=True,
    ),
    Family(
        name="fish-speech",
        stages=("tts",),
        package="omnibus_services.tts.fish_speech",
        checkpoints=("fishaudio/s2-pro",),
        marker="config.json",
        marker_says=r'"model_type":\s*"fish_qwen3_omni"',
        torch=True,
    ),
    Family(
        name="moss-tts",
        stages=("tts",),
        package="omnibus_services.tts.moss_tts",
        checkpoints=(
            "OpenMOSS-Team/MOSS-TTS-v1.5",
            "OpenMOSS-Team/MOSS-TTS",
            "OpenMOSS-Team/MOSS-TTS-Local-Transformer-v1.5",
            "OpenMOSS-Team/MOSS-TTSD-v1.0",
            "OpenMOSS-Team/MOSS-VoiceGenerator",
            "OpenMOSS-Team/MOSS-SoundEffect",
        ),
        marker="config.json",
        marker_says=r'"model_type":\s*"moss_tts_(delay|local)"',
        torch=True,
    ),
    Family(
        name="cosyvoice3",
        stages=("tts",),
        package="omnibus_services.tts.cosyvoice3",
        checkpoints=("FunAudioLLM/Fun-CosyVoice3-0.5B-2512",),
        marker="cosyvoice3.yaml",
        torch=True,
    ),
    Family(
        name="ming-flash",
        stages=("tts",),
        package="omnibus_services.tts.ming.flash",
        checkpoints=("inclusionAI/Ming-flash-omni-2.0",),
        marker="talker/config.json",
        marker_says='"BailingTalker2"',
        torch=True,
    ),
    Family(
        name="moss-realtime",
        stages=("tts",),
        package="omnibus_services.tts.moss_tts.realtime",
        checkpoints=("OpenMOSS-Team/MOSS-TTS-Realtime",),
        marker="config.json",
        marker_says=r'"model_type":\s*"moss_tts_realtime"',
        torch=True,
    ),
    Family(
        name="moss-nano",
        stages=("tts",),
        package="omnibus_services.tts.moss_tts.nano",
        checkpoints=("OpenMOSS-Team/MOSS-TTS-Nano-100M", "OpenMOSS-Team/MOSS-TTS-Nano"),
        marker="config.json",
        marker_says=r'"model_type":\s*"moss_tts_nano"',
        torch=True,
    ),
    Family(
        name="audex-tta",
        stages=("tts",),
        package="omnibus_services.tts.audex.tta",
        # It lists no checkpoint. Its repository is Audex's, which speaks unless XCodec lies in it.
        marker="xcodec/config.json",
        marker_says=r'"model_type":\s*"xcodec"',
        torch=True,
        makes_sounds=True,
    ),
    Family(
        name="audex",
        stages=("tts",),
        package="omnibus_services.tts.audex",
        checkpoints=("nvidia/Nemotron-Labs-Audex-2B", "nvidia/Nemotron-Labs-Audex-30B-A3B"),
        marker="config.json",
        marker_says=r'"model_type":\s*"nemotron_labs_audex"',
        torch=True,
    ),
    Family(
        name="glm-tts",
        stages=("tts",),
        package="omnibus_services.tts.glm_tts",
        checkpoints=("zai-org/GLM-TTS",),
        marker="flow/config.yaml",
        torch=True,
    ),
    Family(
        name="step-audio2",
        stages=("tts",),
        package="omnibus_services.tts.step_audio2",
        checkpoints=("stepfun-ai/Step-Audio-2-mini", "stepfun-ai/Step-Audio-2-mini-Base"),
        marker="config.json",
        marker_says=r'"model_type":\s*"step_audio_2"',
        torch=True,
    ),
    Family(
        name="ming-moe",
        stages=("tts",),
        package="omnibus_services.tts.ming.moe",
        checkpoints=("inclusionAI/Ming-omni-tts-16.8B-A3B",),
        marker="config.json",
        marker_says=r'(?s)^(?=.*"ditar_config").*"model_type":\s*"bailingmm"',
        torch=True,
    ),
    Family(
        name="indextts",
        stages=("tts",),
        package="omnibus_services.tts.indextts",
        checkpoints=("IndexTeam/IndexTTS-2.5", "IndexTeam/IndexTTS-2"),
        marker="wav2vec2bert_stats.pt",
        torch=True,
    ),
    Family(
        name="vevo2",
        stages=("tts",),
        package="omnibus_services.tts.vevo2",
        checkpoints=("RMSnow/Vevo2",),
        marker="contentstyle_modeling/posttrained/amphion_config.json",
        torch=True,
    ),
    Family(
        name="covo-audio",
        stages=("tts",),
        package="omnibus_services.tts.covo_audio",
        checkpoints=("tencent/Covo-Audio-Chat",),
        marker="config.json",
        marker_says=r'"model_type":\s*"covo_audio"',
        torch=True,
    ),
    Family(
        name="whisper",
        stages=("transcriber",),
        package="omnibus_services.transcriber.whisper",
        checkpoints=tuple(f"openai/whisper-{size}" for size in _WHISPER_SIZES),
        hub_names=r"openai/whisper-[\w.-]+",
        marker="config.json",
        marker_says=r'"model_type":\s*"whisper"',
        torch=True,
    ),
    Family(
        name="hyperclovax",
        stages=("thinker", "image-decoder", "audio-decoder", "pipeline"),
        package="omnibus_services.omni.hyperclovax",
        checkpoints=("naver-hyperclovax/HyperCLOVAX-SEED-Omni-8B",),
        marker="config.json",
        marker_says=r'(?s)"HCXVisionV2ForCausalLM".*"discrete_audio_unit_0_id"',
        torch=True,
    ),
    Family(
        name="llama",
        default_model="smollm2",
        stages=("thinker",),
        package="omnibus_services.thinker.llama",
        checkpoints=tuple(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")),
        hub_names=r"HuggingFaceTB/SmolLM2-\w+-Instruct",
        marker="config.json",
        marker_says=r'"(Llama|Mistral|Qwen2|Qwen3)ForCausalLM"',
        torch=True,
    ),
    Family(
        name="openai-server",
        stages=("thinker",),
        package="omnibus_services.thinker.openai_proxy",
        hub_names=r"https?://.*",
    ),
    Family(
        name="stable-audio",
        stages=("audio-diffusion",),
        package="omnibus_services.audio_diffusion.stable_audio",
        checkpoints=("stabilityai/stable-audio-open-1.0",),
        marker=PIPELINE_INDEX,
        marker_says='"StableAudioPipeline"',
        torch=True,
    ),
    Family(
        name="diffusers-image",
        stages=("vision",),
        package="omnibus_services.vision",
        checkpoints=("stable-diffusion-v1-5/stable-diffusion-v1-5",),
        hub_names=None,
        marker=PIPELINE_INDEX,
        torch=True,
    ),
)


@cache
def all_families() -> tuple[Family, ...]:
    """Installed families come first, since a built-in one may claim every checkpoint of an architecture."""
    installed = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        with explain_load_errors(f"The entry point {entry.name} = {entry.value}", "a model family"):
            if not isinstance(family := entry.load(), Family):
                raise TypeError("it must name a `Family` of omnibus_services.registry")
        installed.append(family)
    return (*installed, *FAMILIES)


def family_by_name(source: str) -> Family | None:
    """Return the family that has `source` as its short name or among its hub names."""
    for family in all_families():
        is_short_name = family.hub_names is not None and source == family.short_name
        if is_short_name or source in family.checkpoints:
            return family
        if family.hub_names and re.fullmatch(family.hub_names, source):
            return family
    return None


def short_names(families: Iterable[Family]) -> list[str]:
    return [family.short_name for family in families if family.hub_names is not None and family.marker]


def family_of(source: str, other_names: Iterable[str] = ()) -> Family:
    """Return the family of a short name, a local path or a hub id. An error may suggest `other_names` too."""
    if family := family_by_name(source):
        return family
    check_readable(path := Path(source))
    if path.is_dir():
        if not (family := _match_marker(path.glob)):
            for file in path.glob("*.json"):
                check_readable(file)
    elif path.exists():
        if not (family := _match_marker(path.parent.glob)):
            raise SetupError(
                f"{source} is a file, and its folder holds no checkpoint that Omnibus knows. "
                "Name a checkpoint's folder, a folder with a stack.toml, or a .toml file."
            )
    elif _HUB_ID.fullmatch(source):  # Try the cache first, so that a second start needs no network.
        with _suggesting(source):
            family = _match_marker(partial(_hub_marker_files, source, cached_file)) or _match_marker(
                partial(_hub_marker_files, source, hub_file)
            )
    else:
        named = short_names(all_families())
        meant = closest_name(source, [*named, *other_names, *_known_checkpoints()])
        raise SetupError(
            f"There is no model, folder or stack file {source!r}.{did_you_mean(meant)} "
            f"A hub id is OWNER/NAME. The models by name: {format_list(named, limit=len(named))}."
        )
    if not family:
        raise SetupError(
            f"{source} holds no checkpoint that Omnibus knows. docs/models.md lists the layouts."
        )
    return family


def _known_checkpoints() -> list[str]:
    return [name for family in all_families() for name in family.checkpoints]


@contextmanager
def _suggesting(source: str) -> Iterator[None]:
    """If a download fails, suggest the known checkpoint whose id is nearly `source`."""
    try:
        yield
    except DownloadError as error:
        # The hub has many models that are not listed here, so the names must be very alike.
        meant = closest_name(source, _known_checkpoints(), cutoff=0.85)
        if _HUB_ID.fullmatch(source) and meant != source:
            raise SetupError(f"{error}{did_you_mean(meant)}") from None
        raise


def _match_marker(files: Callable[[str], Iterable[Path]]) -> Family | None:
    for family in (family for family in all_families() if family.marker):
        for file in files(family.marker):
            if not family.marker_says:
                return family
            with explain_load_errors(file, "JSON"):
                json.loads(content := file.read_bytes())  # A file that was cut would pass as an unknown one.
            if re.search(family.marker_says.encode(), content):
                return family
    return None


def _hub_marker_files(repository: str, get: Callable[[str, str], Path | None], marker: str) -> list[Path]:
    with suppress(NoSuchFileError):
        if "*" not in marker and (file := get(repository, marker)):
            return [file]
    return []

"""Defines the flags that several commands share. Each has an OMNIBUS_* variable."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from omnibus.errors import SetupError
from omnibus_deploy.logs import LogFormat, LogLevel

_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def flag(name: str, description: str, *short: str, **settings: Any) -> Any:
    variable = "OMNIBUS_" + name.partition("/")[0].upper().replace("-", "_")
    settings.setdefault("envvar", variable)
    return typer.Option(f"--{name}", *short, help=description, **settings)


def _worker_flag(name: str, description: str, *short: str, **settings: Any) -> Any:
    return flag(name, description, *short, rich_help_panel="Worker", **settings)


def _access_flag(name: str, description: str, **settings: Any) -> Any:
    return flag(name, description, rich_help_panel="Access", **settings)


def split_values(values: list[str] | None) -> tuple[str, ...]:
    """Flatten the values of a flag that is given several times, or with commas."""
    return tuple(item for value in values or () for item in re.findall(r"[^\s,]+", value) or [""])


def parse_length(text: str) -> int | Literal["auto"]:
    """Read a number of tokens as vLLM does: 32k is 32,000, 32K is 32,768, and -1 is auto."""
    if (text := text.strip()).lower() in ("auto", "-1"):
        return "auto"
    match = re.fullmatch(r"(\d+)([KMG]?)|(\d+(?:\.\d+)?)([kmg])", text)
    if not match or not (
        length := int(Decimal(match[1] or match[3]) * _MULTIPLES[match[2] or match[4] or ""])
    ):
        raise typer.BadParameter(f"{text!r} is no length. Write it as 4096, 32k, 25.6k, 32K or auto.")
    return length


def output_flag(default_format: str, suffixes: str) -> Any:
    description = f"Its suffix sets the format, such as {suffixes}; - is {default_format} on standard output."
    return flag("output", description, "-o", dir_okay=False, allow_dash=True)


Nats = Annotated[str, flag("nats", "The broker's URL; for a cluster, several with commas.", metavar="URL")]
Namespace = Annotated[str, flag("namespace", "Keeps stacks apart that share a broker.")]
Host = Annotated[str, flag("host", "The address that the gateway listens on.")]
Port = Annotated[int, flag("port", "The gateway's port.", min=1, max=65535)]
StackFile = Annotated[str | None, flag("stack", "A stack file, or a shipped stack's name.", metavar="FILE")]

Logs = Annotated[LogFormat, flag("log-format", "Lines of text, or of JSON.")]
Level = Annotated[LogLevel, flag("log-level", "At debug, a failure's text may quote a request.")]

ApiKeys = Annotated[
    list[str] | None, _access_flag("api-key", "Callers need this key; give it again for several.")
]
RequestsPerKey = Annotated[
    int | None, _access_flag("max-requests-per-key", "Requests that one key may have under way.", min=1)
]
Origins = Annotated[list[str] | None, _access_flag("allowed-origins", "Web pages that may call, or *.")]
Hosts = Annotated[
    list[str] | None, _access_flag("allowed-hosts", "Public names of a gateway that has no key, or *.")
]
MediaDomains = Annotated[
    list[str] | None,
    _access_flag("allowed-media-domains", "Hosts that a request's URLs may be fetched from."),
]
MediaFolder = Annotated[
    Path | None, _access_flag("allowed-local-media-path", "A folder that a request's file: URLs may name.")
]

AudioFile = Annotated[Path, output_flag("wav", ".wav or .mp3")]
ModelName = Annotated[str | None, flag("model", "A running model; by default, the stack's.")]
VoiceFlag = Annotated[str | None, flag("voice", "One of the model's voices.")]
SeedFlag = Annotated[int | None, flag("seed", "The same seed gives the same result.")]
SpeedFlag = Annotated[float | None, flag("speed", "From 0.25 to 4.")]
SampleRateFlag = Annotated[int | None, flag("sample-rate", "In Hz; by default, the model's.")]

ServedModelName = Annotated[str | None, _worker_flag("served-model-name", "Serve the model under this name.")]
Device = Annotated[str | None, _worker_flag("device", "Where the model runs, such as cpu or cuda:0.")]
TensorParallelSize = Annotated[
    int | None, _worker_flag("tensor-parallel-size", "Split a thinker over this many GPUs.", "-tp", min=1)
]
Dtype = Annotated[str | None, _worker_flag("dtype", "The type of the weights, such as float32.")]
MaxJobs = Annotated[int | None, _worker_flag("max-jobs", "Requests that a worker runs at once.", min=1)]
MaxQueue = Annotated[int | None, _worker_flag("max-queue", "Requests that a full worker holds.", min=0)]
MaxNumSeqs = Annotated[
    int | None, _worker_flag("max-num-seqs", "Requests that a model computes in one step.", min=1)
]
MaxModelLen = Annotated[
    Any,
    _worker_flag(
        "max-model-len",
        "The context in tokens, such as 4096, 32k (32,000), 32K (32,768) or auto.",
        parser=parse_length,
        metavar="LENGTH",
    ),
]
IdleUnload = Annotated[
    float | None,
    _worker_flag(
        "idle-unload",
        "Unload a model after this long without a request. The next one loads it again.",
        metavar="SECONDS",
        min=0,
    ),
]
GpuMemory = Annotated[
    float | None, _worker_flag("gpu-memory-utilization", "The share of its GPU that a GPU model may take.")
]
EnforceEager = Annotated[bool | None, _worker_flag("enforce-eager", "Run a GPU model without CUDA graphs.")]
Kernels = Annotated[bool | None, _worker_flag("kernels/--no-kernels", "Use Triton kernels on a GPU.")]

# These are vLLM's flags. A command line copied from there either works or says what to change.
Omni = Annotated[bool, flag("omni", "Does nothing.", hidden=True)]
TrustRemoteCode = Annotated[bool, flag("trust-remote-code", "Does nothing.", hidden=True)]


def _refuse_deploy_config(value: str | None) -> None:
    if value is not None:
        raise SetupError(
            "--deploy-config is vLLM-Omni's. Give a stack file instead: omnibus serve stack.toml"
        )


DeployConfig = Annotated[
    str | None, flag("deploy-config", "Refused.", hidden=True, callback=_refuse_deploy_config)
]

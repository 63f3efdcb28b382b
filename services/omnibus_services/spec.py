"""Defines the description of a model to load, and the checks and errors of loading it."""

import difflib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from stat import S_ISDIR
from typing import Any, NamedTuple, Self

from pydantic import ValidationError

from omnibus.errors import SchemaT, SetupError, format_list, quote_text

_MAX_CAUSE_CHARACTERS = 400

log = logging.getLogger(__name__)


class SettingError(SetupError):
    """A model's settings are wrong, as opposed to its files. This stops the start of a whole stack."""


class Rank(NamedTuple):
    """Says where one process of a model runs."""

    device: str | None = None
    gpu_share: float = 1.0


@dataclass(frozen=True)
class ModelSpec:
    name: str
    source: str
    device: str | None = None
    dtype: str | None = None
    gpu_memory_utilization: float | None = None
    enforce_eager: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # The family's `Options` validates these.
    stage: str | None = None  # This is set only for a model that has several stages.
    gpu_share: float = 1.0  # The rest of the GPU's memory is meant for other workers.
    kernels: bool = True  # If false, a GPU runs the torch reference of each kernel, without graphs.
    # Under tensor parallelism, `device` and `gpu_share` are rank 0's, and these are the other ranks'.
    followers: tuple[Rank, ...] = ()
    may_split: bool = False  # If true, dividing the GPUs may give it a follower, on a GPU that is left over.
    # Dividing the GPUs notes the least that the worker needs of each, by its UUID.
    gpu_bytes: dict[str, int] = field(default_factory=dict)

    @property
    def ranks(self) -> list[Rank]:
        return [Rank(self.device, self.gpu_share), *self.followers]

    def placed_on(self, ranks: Sequence[Rank]) -> Self:
        return replace(self, device=ranks[0].device, gpu_share=ranks[0].gpu_share, followers=tuple(ranks[1:]))


def read_settings(schema: type[SchemaT], table: dict[str, Any], where: str) -> SchemaT:
    """Validate a table of settings, in which an unknown key is an error that suggests the right one."""
    for key in table.keys() - schema.model_fields.keys():
        similar = difflib.get_close_matches(key, schema.model_fields, n=1)
        hint = (
            f"Did you mean {similar[0]!r}?"
            if similar
            else f"The keys are: {format_list(schema.model_fields)}."
        )
        raise SetupError(f"{where}: unknown key {quote_text(key)}. {hint}")
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        # The error of a model-level validator has no location.
        location = f"{where}: {first['loc'][0]}" if first["loc"] else where
        raise SetupError(f"{location}: {first['msg']}.") from None


def require_cpu(spec: ModelSpec) -> None:
    """Refuse any device but the CPU and any dtype but float32, as the ONNX families must."""
    if spec.device not in (None, "cpu"):
        raise SettingError(f"{spec.name} runs on the CPU, not on {spec.device!r}. Leave the device out.")
    if spec.dtype not in (None, "auto", "float32"):
        raise SettingError(f"{spec.name} runs in float32, not in {spec.dtype!r}. Leave the dtype out.")


@contextmanager
def explain_load_errors(source: Path | str, kind: str) -> Iterator[None]:
    """Turn any error that is raised while `source` loads into a one-line `SetupError`.

    The registry does this for every family. A family needs it only to name one file among several.
    """
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        log.debug("%s did not load.", source, exc_info=True)
        check_readable(Path(source))  # safetensors calls a file missing that it may not read.
        cause = describe_error(error)
        if is_out_of_memory(error):
            raise SetupError(
                f"{source} does not fit its device ({cause}). Lower max_batch, or give it more memory."
            ) from None
        if isinstance(error, json.JSONDecodeError) and (file := _file_holding(error.doc, Path(source))):
            source, kind = file, "JSON"
        raise SetupError(f"{source} does not load as {kind} ({cause}).") from None


def check_readable(path: Path) -> None:
    """Refuse a path that is there but cannot be read, as often happens to a folder mounted in a container."""
    try:
        is_readable = os.access(path, os.R_OK | os.X_OK if S_ISDIR(path.stat().st_mode) else os.R_OK)
    except PermissionError:  # A folder above it is closed.
        is_readable = False
    except OSError:
        if os.path.lexists(path):
            raise SetupError(
                f"{path} is a link to something that is not here. Copy the files themselves, as with cp -rL."
            ) from None
        return
    if not is_readable:
        raise SetupError(
            f"The user {os.getuid()} may not read {path}. Let it, as with chmod -R a+rX on the folder."
        )


def describe_error(error: Exception) -> str:
    """Return a library's error as one short line."""
    message = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
    cause = f"{type(error).__name__}: {message}"
    return cause if len(cause) <= _MAX_CAUSE_CHARACTERS else f"{cause[:_MAX_CAUSE_CHARACTERS]}..."


def _file_holding(text: str, source: Path) -> Path | None:
    """Find the JSON file in or beside `source` that holds `text`, since the libraries do not name it."""
    with suppress(OSError):
        for file in source.parent.glob("*.json") if source.is_file() else source.rglob("*.json"):
            if file.read_text(errors="replace") == text:
                return file
    return None


def is_out_of_memory(error: Exception) -> bool:
    """Recognise an out-of-memory error by its text, since the CPU allocator has no exception class."""
    by_text = any(phrase in str(error) for phrase in ("allocate memory", "out of memory"))
    return by_text or isinstance(error, MemoryError)

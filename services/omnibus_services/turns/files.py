"""Finds Smart Turn's model, in its makers' hub repository or in their package."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from omnibus_services.hub import cached_file, hub_file

_REPOSITORY, _FILE = "pipecat-ai/smart-turn-v3", "smart-turn-v3.2-cpu.onnx"


def local_smart_turn() -> Path | None:
    """Return the file if it is on this machine. The package is not imported, since it loads many others."""
    with suppress(PackageNotFoundError):
        file = Path(
            str(distribution("pipecat-ai").locate_file(f"pipecat/audio/turn/smart_turn/data/{_FILE}"))
        )
        if file.is_file():
            return file
    return cached_file(_REPOSITORY, _FILE)


def fetch_smart_turn() -> Path:
    return local_smart_turn() or hub_file(_REPOSITORY, _FILE)

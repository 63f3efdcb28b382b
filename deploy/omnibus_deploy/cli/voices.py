"""`omnibus voices` manages the uploaded voices."""

import asyncio
import json
import os
import zipfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from omnibus import Client, OmnibusError
from omnibus.errors import SetupError, format_list, validate_fields
from omnibus.protocol.requests.voices import AddVoice, fold_name
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.transport.broker import DEFAULT_URL
from omnibus.visible_text import escape_hidden
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.client_common import connect_to_stack
from omnibus_deploy.cli.voice_backups import find_voices, read_names, write_voice

T = TypeVar("T")
VoiceName = Annotated[str, typer.Argument(help="The voice's name.")]

voices = typer.Typer(help="List, add, remove, back up and restore voices.", no_args_is_help=True)


@voices.command("list")
def list_voices(
    model: Annotated[
        str | None, flags.flag("model", "Only this model's own voices, beside the uploads.")
    ] = None,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """List the built-in, precomputed and uploaded voices."""
    listing = _run_with_client(nats, namespace, lambda client: client.voices("list", model=model))
    uploads = {fold_name(voice["name"]): voice for voice in listing["uploaded_voices"]}
    for name in listing["voices"]:
        voice = uploads.get(name)
        kind = voice and ("sample" if voice["embedding_source"] == "audio" else "embedding")
        typer.echo(f"{escape_hidden(voice['name'])}\tuploaded {kind}" if voice else name)


@voices.command()
def add(
    name: VoiceName,
    file: Annotated[
        Path,
        typer.Argument(help="A recording, or an embedding as a .json list.", exists=True, dir_okay=False),
    ],
    consent: Annotated[str, flags.flag("consent", "Your record of the speaker's consent.")],
    ref_text: Annotated[str | None, flags.flag("ref-text", "What the recording says.")] = None,
    description: Annotated[str | None, flags.flag("description", "A note on the speaker.")] = None,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Upload a voice, in place of any upload of that name."""
    fields: dict[str, Any] = {
        "name": name,
        "consent": consent,
        "ref_text": ref_text,
        "speaker_description": description,
    }
    try:
        data = file.read_bytes()
        fields |= (
            {"speaker_embedding": json.loads(data)}
            if file.suffix.lower() == ".json"
            else {"audio_sample": data}
        )
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {file}: {error}.") from None
    _run_with_client(
        nats, namespace, lambda client: client.voices("add", **validate_fields(AddVoice, fields).model_dump())
    )
    typer.echo(f"Added {name}.", err=True)


@voices.command()
def remove(
    name: VoiceName, nats: flags.Nats = DEFAULT_URL, namespace: flags.Namespace = DEFAULT_NAMESPACE
) -> None:
    """Delete an uploaded voice."""
    _run_with_client(nats, namespace, lambda client: client.voices("remove", name=name))
    typer.echo(f"Removed {name}.", err=True)


@voices.command()
def export(
    file: Annotated[Path, typer.Argument(help="The zip file to write.", dir_okay=False)],
    force: Annotated[
        bool, flags.flag("force", "Replace the file even if it holds voices that the new backup lacks.")
    ] = False,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Back up every uploaded voice."""
    # A failure must not spoil an earlier backup.
    partial_file = file.with_name(f"{file.name}.{os.getpid()}.part")

    async def back_up(client: Client) -> tuple[int, int]:
        uploads, written = (await client.voices("list"))["uploaded_voices"], 0
        with zipfile.ZipFile(partial_file, "w") as backup:
            for upload in uploads:
                try:
                    write_voice(backup, written, await client.voices("get", name=upload["name"]))
                    written += 1
                except OmnibusError as error:
                    # These codes mean that the voice is damaged or was just deleted.
                    if error.code not in ("internal", "voice_not_found"):
                        raise
                    typer.echo(f"Skipped {escape_hidden(upload['name'])}: {error}", err=True)
        return written, len(uploads)

    try:
        written, count = _run_with_client(nats, namespace, back_up)
        if not force:
            _check_nothing_is_lost(file, partial_file)
        with partial_file.open("rb") as backup:
            os.fsync(backup)  # Otherwise a power cut could leave an empty file in place of both backups.
        partial_file.replace(file)
    except OSError as error:
        raise SetupError(f"Cannot write {file}: {error.strerror}.") from None
    finally:
        with suppress(OSError):  # The file is gone, or could never be made.
            partial_file.unlink()
    typer.echo(f"Wrote {written} of {count} voices to {file}.", err=True)
    raise typer.Exit(written != count)


def _check_nothing_is_lost(old: Path, new: Path) -> None:
    advice = "Export to another file, or replace this one with --force."
    if (names := read_names(old)) is None:
        raise SetupError(f"{old} exists, and is damaged or is no backup. {advice}")
    kept = set(map(fold_name, read_names(new) or ()))
    if lost := [escape_hidden(name) for name in names if fold_name(name) not in kept]:
        raise SetupError(f"{old} holds voices that the new backup would lack: {format_list(lost)}. {advice}")


@voices.command("import")
def import_voices(
    source: Annotated[Path, typer.Argument(help="A backup, or vLLM-Omni's folder of uploads.", exists=True)],
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Add every voice of a backup, in place of uploads of the same names."""
    loaders = find_voices(source)

    async def restore(client: Client) -> int:
        restored = 0
        for entry, load in loaders.items():
            try:
                await client.voices("add", **validate_fields(AddVoice, load()).model_dump())
                restored += 1
            except Exception as error:  # Zip, JSON, safetensors and the service each raise their own types.
                if isinstance(error, OmnibusError) and error.status >= 500:
                    raise
                typer.echo(f"Skipped {entry}: {error}", err=True)
        return restored

    restored = _run_with_client(nats, namespace, restore)
    typer.echo(f"Imported {restored} of {len(loaders)} voices.", err=True)
    raise typer.Exit(restored != len(loaders))


def _run_with_client(nats: str, namespace: str, work: Callable[[Client], Awaitable[T]]) -> T:
    async def run() -> T:
        async with connect_to_stack(client := Client(nats, namespace)):
            return await work(client)

    return asyncio.run(run())

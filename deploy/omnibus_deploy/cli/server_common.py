"""Helpers for the commands that run or prepare a stack: `serve`, `gateway`, `worker` and `pull`."""

import re
from pathlib import Path

import typer

from omnibus_deploy.cli import flags
from omnibus_deploy.cli.help_text import name_list
from omnibus_deploy.stack.config import Stack, shipped_stacks
from omnibus_gateway.policy import Policy
from omnibus_services.registry import FAMILIES, short_names

SOURCE_HELP = "A short name, a hub id or a checkpoint folder"


def list_sources() -> str:
    """Name the built-in models alone. Listing the installed ones would import them for every command."""
    return f"{name_list('Models', short_names(FAMILIES))}\n\n{name_list('Stacks', shipped_stacks())}"


def policy_from_flags(context: typer.Context) -> Policy:
    params = context.params
    folder = params["allowed_local_media_path"]
    origins = flags.split_values(params["allowed_origins"])
    return Policy(
        flags.split_values(params["api_key"]),
        params["max_requests_per_key"],
        tuple(re.sub(r"(?<=[^:/])/+$", "", origin.lower()) for origin in origins),
        tuple(map(str.lower, flags.split_values(params["allowed_media_domains"]))),
        folder and Path(folder),
        tuple(host.lower().removesuffix(".") for host in flags.split_values(params["allowed_hosts"])),
    )


def apply_worker_flags(stack: Stack, context: typer.Context) -> None:
    if count := context.params["max_num_seqs"]:  # This comes first, so that --max-jobs wins.
        stack.limit_batches(count)
    if length := context.params["max_model_len"]:
        stack.limit_contexts(None if length == "auto" else length)
    keys = ("device", "dtype", "max_jobs", "max_queue", "gpu_memory_utilization", "enforce_eager", "kernels")
    stack.override({key: context.params[key] for key in keys})
    if size := context.params["tensor_parallel_size"]:
        stack.split_thinkers(size)
    if name := context.params["served_model_name"]:
        stack.rename_only_model(name)
    stack.unload_when_idle(context.params["idle_unload"])

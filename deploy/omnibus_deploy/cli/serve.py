"""`omnibus serve` runs a whole stack."""

import logging
from pathlib import Path
from typing import Annotated

import typer
from platformdirs import user_data_path

from omnibus.errors import format_list
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus_deploy import logs
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.server_common import SOURCE_HELP, apply_worker_flags, list_sources, policy_from_flags
from omnibus_deploy.stack.config import Stack
from omnibus_deploy.supervisor.launch import serve_stack
from omnibus_deploy.supervisor.serve_config import ServeConfig
from omnibus_services.registry import TORCH_EXTRA

EPILOG = list_sources()

log = logging.getLogger(__name__)


def serve(
    context: typer.Context,
    what: Annotated[
        list[str] | None, typer.Argument(help=f"{SOURCE_HELP}; or a stack's name or file.")
    ] = None,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = 8000,
    nats_port: Annotated[
        int, flags.flag("nats-port", "The broker's port, on loopback.", min=1, max=65535)
    ] = 4222,
    nats: Annotated[str | None, flags.flag("nats", "Use this broker, and start none.", metavar="URL")] = None,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
    data_dir: Annotated[
        Path | None, flags.flag("data-dir", "Where the broker keeps its data and log.")
    ] = None,
    thinker: Annotated[
        str | None,
        flags.flag(
            "thinker", "Another thinker for the pipelines: a model, or a server's URL.", metavar="WHAT"
        ),
    ] = None,
    wyoming_port: Annotated[
        int | None,
        flags.flag("wyoming-port", "Also serve Home Assistant, usually on 10300.", min=1, max=65535),
    ] = None,
    wyoming_host: Annotated[
        str, flags.flag("wyoming-host", "The address of that port, which has no keys.")
    ] = "127.0.0.1",
    api_key: flags.ApiKeys = None,
    max_requests_per_key: flags.RequestsPerKey = None,
    allowed_origins: flags.Origins = None,
    allowed_hosts: flags.Hosts = None,
    allowed_media_domains: flags.MediaDomains = None,
    allowed_local_media_path: flags.MediaFolder = None,
    log_format: flags.Logs = logs.LogFormat.text,
    log_level: flags.Level = logs.LogLevel.info,
    served_model_name: flags.ServedModelName = None,
    device: flags.Device = None,
    tensor_parallel_size: flags.TensorParallelSize = None,
    dtype: flags.Dtype = None,
    max_jobs: flags.MaxJobs = None,
    max_queue: flags.MaxQueue = None,
    max_num_seqs: flags.MaxNumSeqs = None,
    max_model_len: flags.MaxModelLen = None,
    idle_unload: flags.IdleUnload = None,
    gpu_memory_utilization: flags.GpuMemory = None,
    enforce_eager: flags.EnforceEager = None,
    kernels: flags.Kernels = None,
    omni: flags.Omni = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    deploy_config: flags.DeployConfig = None,
) -> None:
    """Run a broker, the gateway and workers; with no arguments, the default stack."""
    logs.set_up(log_format, log_level, serving=True)

    def read_stack() -> Stack:
        stack = Stack.from_sources(what or ["default"])
        if thinker:
            stack.swap_thinker(thinker)
        elif what in (None, [], ["default"]):
            _drop_uninstalled_models(stack)
        apply_worker_flags(stack, context)
        stack.check_names()
        return stack

    policy = policy_from_flags(context)
    data_dir = data_dir or user_data_path("omnibus")
    if not wyoming_port and wyoming_host != "127.0.0.1":
        log.warning("Wyoming is off, since --wyoming-host was given without --wyoming-port.")
    wyoming = (wyoming_host, wyoming_port) if wyoming_port else None
    config = ServeConfig(
        host, port, nats_port, nats, namespace, data_dir, policy, log_format, log_level, wyoming
    )
    serve_stack(read_stack, config)


def _drop_uninstalled_models(stack: Stack) -> None:
    uninstalled = {name for name, entry in stack.models.items() if not entry.resolve(name)[0].installed}
    if removed := stack.remove_models(uninstalled):
        log.warning("Leaving out %s, which need %s", format_list(removed), TORCH_EXTRA)

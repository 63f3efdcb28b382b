"""The commands that run a stack, or one part of it."""

import gc
import logging
import signal
from pathlib import Path
from typing import Annotated

import typer
import uvloop
from platformdirs import user_data_path

from omnibus import Client
from omnibus.errors import SetupError, listed
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.transport.broker import DEFAULT_URL
from omnibus_deploy import flags, logs
from omnibus_deploy.gpus import take_a_gpu
from omnibus_deploy.nats_server import find_nats_server
from omnibus_deploy.serve import Site
from omnibus_deploy.serve import serve as serve_stack
from omnibus_deploy.stack import VOICES, Stack
from omnibus_gateway.policy import Policy
from omnibus_services.pipeline.stage import Pipeline
from omnibus_services.registry import TORCH_EXTRA
from omnibus_services.runtime.worker import Worker

_WHAT = "A short name, a hub id or a checkpoint folder"

log = logging.getLogger(__name__)


def serve(
    context: typer.Context,
    what: Annotated[list[str] | None, typer.Argument(help=f"{_WHAT}; or a stack's name or file.")] = None,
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
    api_key: flags.ApiKeys = None,
    max_requests_per_key: flags.RequestsPerKey = None,
    allowed_origins: flags.Origins = None,
    allowed_media_domains: flags.MediaDomains = None,
    allowed_local_media_path: flags.MediaFolder = None,
    log_format: flags.Logs = logs.LogFormat.text,
    log_level: flags.Level = logs.LogLevel.info,
    served_model_name: flags.ServedModelName = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    max_jobs: flags.MaxJobs = None,
    max_queue: flags.MaxQueue = None,
    gpu_memory_utilization: flags.GpuMemory = None,
    enforce_eager: flags.EnforceEager = None,
    omni: flags.Omni = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    deploy_config: flags.DeployConfig = None,
) -> None:
    """Run a broker, the gateway and workers; with no arguments, the default stack."""
    logs.set_up(log_format, log_level, serving=True)
    policy, stack = _policy(context), Stack.of(what or ["default"])
    if thinker:
        stack.swap_thinker(thinker)
    elif what in (None, [], ["default"]):
        _leave_out_what_is_not_installed(stack)
    _apply_worker_flags(stack, context)
    data_dir = data_dir or user_data_path("omnibus")
    serve_stack(stack, Site(host, port, nats_port, nats, namespace, data_dir, policy, log_format, log_level))


def gateway(
    context: typer.Context,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = 8000,
    stack: flags.StackFile = None,
    api_key: flags.ApiKeys = None,
    max_requests_per_key: flags.RequestsPerKey = None,
    allowed_origins: flags.Origins = None,
    allowed_media_domains: flags.MediaDomains = None,
    allowed_local_media_path: flags.MediaFolder = None,
    log_format: flags.Logs = logs.LogFormat.text,
    log_level: flags.Level = logs.LogLevel.info,
) -> None:
    """Run the gateway alone. A stack gives it aliases, defaults and the models to expect."""
    from omnibus_gateway import server  # here, to spare every other command Litestar's import
    from omnibus_gateway.dispatch.catalog import Routing

    logs.set_up(log_format, log_level, serving=True)
    told = Stack.named(stack) if stack else Stack()
    routing = Routing(tuple(told.workers), told.defaults, told.aliases.models, told.aliases.voices)
    uvloop.run(server.serve(Client(nats, namespace), routing, _policy(context), host, port))


def worker(
    context: typer.Context,
    what: Annotated[str, typer.Argument(help=f"{_WHAT}; a name in --stack; or voices.")],
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
    stack: flags.StackFile = None,
    stage: Annotated[str | None, flags.flag("stage", "One stage of a model that has several.")] = None,
    health_file: Annotated[
        Path | None, flags.flag("health-file", "Touch this every 2 s once ready, for a health check.")
    ] = None,
    gpu_locks: Annotated[
        Path | None,
        flags.flag("gpu-locks", "A folder, through which the workers that share it each take another GPU."),
    ] = None,
    log_format: flags.Logs = logs.LogFormat.text,
    log_level: flags.Level = logs.LogLevel.info,
    served_model_name: flags.ServedModelName = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    max_jobs: flags.MaxJobs = None,
    max_queue: flags.MaxQueue = None,
    gpu_memory_utilization: flags.GpuMemory = None,
    enforce_eager: flags.EnforceEager = None,
    omni: flags.Omni = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    deploy_config: flags.DeployConfig = None,
) -> None:
    """Run one worker alone."""
    logs.set_up(log_format, log_level, serving=True)
    client = Client(nats, namespace)
    if what == VOICES:
        from omnibus_services.voices.service import Voices

        return uvloop.run(Voices(client).serve(max_jobs, max_queue, health_file))
    whole = Stack.named(stack) if stack else Stack.of([what])
    if chain := whole.pipelines.get(what):
        limits = max_jobs or chain.max_jobs, chain.max_queue if max_queue is None else max_queue
        return uvloop.run(
            Worker(client, [(served_model_name or what, Pipeline(chain, client))], *limits).run(health_file)
        )
    if what not in whole.models:
        raise SetupError(
            f"A worker runs one model of a stack: omnibus worker NAME --stack FILE. "
            f"Names: {listed(whole.workers)}."
        )
    chosen = Stack(models={what: whole.models[what]})
    _apply_worker_flags(chosen, context)
    ((name, entry),) = chosen.models.items()
    family, spec = entry.resolve(name, stage=stage)
    if stage is None and len(family.stages) > 1:
        raise SetupError(
            f"{name} needs a worker for each of its stages. Give --stage: {listed(family.stages)}."
        )
    if gpu_locks and not spec.device:
        take_a_gpu(gpu_locks)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would wait for the thread that loads
    services = [(name, service) for service in family.services(spec, client)]
    # A later look for garbage among all that the libraries have made would stop every stream for 0.3 s.
    gc.collect()
    gc.freeze()
    uvloop.run(Worker(client, services, entry.max_jobs, entry.max_queue).run(health_file))


def pull(
    what: Annotated[list[str] | None, typer.Argument(help=f"{_WHAT}; or a stack's name or file.")] = None,
    broker: Annotated[
        bool, flags.flag("broker/--no-broker", "Get nats-server too, which `serve` runs.")
    ] = True,
) -> None:
    """Download all that `serve` would, so that it starts offline; with no arguments, the default stack's."""
    for name, entry in Stack.of(what or ["default"]).models.items():
        for family, spec in entry.each_worker(name).values():
            family.pull(spec)
        typer.echo(f"{name} is on disk.")
    if broker:
        typer.echo(f"nats-server is at {find_nats_server()}.")


def _policy(context: typer.Context) -> Policy:
    given = context.params
    folder = given["allowed_local_media_path"]
    return Policy(
        flags.items(given["api_key"]),
        given["max_requests_per_key"],
        tuple(origin.lower().rstrip("/") for origin in flags.items(given["allowed_origins"])),
        tuple(map(str.lower, flags.items(given["allowed_media_domains"]))),
        folder and Path(folder),
    )


def _leave_out_what_is_not_installed(stack: Stack) -> None:
    lacking = {name for name, entry in stack.models.items() if not entry.resolve(name)[0].installed}
    if gone := stack.leave_out(lacking):
        log.warning("Leaving out %s, which need %s", listed(gone), TORCH_EXTRA)


def _apply_worker_flags(stack: Stack, context: typer.Context) -> None:
    keys = ("device", "dtype", "max_jobs", "max_queue", "gpu_memory_utilization", "enforce_eager")
    stack.override({key: context.params[key] for key in keys})
    if name := context.params["served_model_name"]:
        stack.rename_only_model(name)

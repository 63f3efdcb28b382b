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
from omnibus.broker import DEFAULT_URL
from omnibus.errors import SetupError, listed
from omnibus.subjects import DEFAULT_NAMESPACE
from omnibus_deploy import flags
from omnibus_deploy.serve import Site
from omnibus_deploy.serve import serve as serve_stack
from omnibus_deploy.stack import VOICES, Stack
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
    stack = Stack.of(what or ["default"])
    if thinker:
        stack.swap_thinker(thinker)
    elif what in (None, [], ["default"]):
        _leave_out_what_is_not_installed(stack)
    _apply_worker_flags(stack, context)
    serve_stack(stack, Site(host, port, nats_port, nats, namespace, data_dir or user_data_path("omnibus")))


def gateway(
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = 8000,
    stack: flags.StackFile = None,
) -> None:
    """Run the gateway alone. A stack gives it aliases, defaults and the models to expect."""
    from omnibus_gateway import server  # here, to spare every other command Litestar's import
    from omnibus_gateway.catalog import Routing

    told = Stack.named(stack) if stack else Stack()
    routing = Routing(tuple(told.workers), told.defaults, told.aliases.models, told.aliases.voices)
    uvloop.run(server.serve(Client(nats, namespace), routing, host, port))


def worker(
    context: typer.Context,
    what: Annotated[str, typer.Argument(help=f"{_WHAT}; a name in --stack; or voices.")],
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
    stack: flags.StackFile = None,
    stage: Annotated[str | None, flags.flag("stage", "One stage of a model that has several.")] = None,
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
    client = Client(nats, namespace)
    if what == VOICES:
        from omnibus_services.voices.service import Voices

        return uvloop.run(Voices(client).serve(max_jobs, max_queue))
    whole = Stack.named(stack) if stack else Stack.of([what])
    if chain := whole.pipelines.get(what):
        limits = max_jobs or chain.max_jobs, chain.max_queue if max_queue is None else max_queue
        return uvloop.run(
            Worker(client, [(served_model_name or what, Pipeline(chain, client))], *limits).run()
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
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would wait for the thread that loads
    services = [(name, service) for service in family.services(spec, client)]
    # A later look for garbage among all that the libraries have made would stop every stream for 0.3 s.
    gc.collect()
    gc.freeze()
    uvloop.run(Worker(client, services, entry.max_jobs, entry.max_queue).run())


def _leave_out_what_is_not_installed(stack: Stack) -> None:
    lacking = {name for name, entry in stack.models.items() if not entry.resolve(name)[0].installed}
    if gone := stack.leave_out(lacking):
        log.warning("Leaving out %s, which need %s", listed(gone), TORCH_EXTRA)


def _apply_worker_flags(stack: Stack, context: typer.Context) -> None:
    keys = ("device", "dtype", "max_jobs", "max_queue", "gpu_memory_utilization", "enforce_eager")
    stack.override({key: context.params[key] for key in keys})
    if name := context.params["served_model_name"]:
        stack.rename_only_model(name)

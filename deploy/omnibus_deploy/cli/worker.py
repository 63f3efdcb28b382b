"""`omnibus worker` runs one worker alone."""

import asyncio
import logging
import signal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
import uvloop

from omnibus import Client
from omnibus.errors import SetupError, format_list
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.transport.broker import DEFAULT_URL
from omnibus_deploy import heap, logs
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.server_common import SOURCE_HELP, apply_worker_flags, list_sources
from omnibus_deploy.stack.config import TURNS, VOICES, PipelineEntry, Stack, find_stack_file
from omnibus_deploy.supervisor.gpu_locks import claim_gpu
from omnibus_deploy.supervisor.gpus import with_shares
from omnibus_services.pipeline.stage import PipelineStage
from omnibus_services.runtime.worker import Worker
from omnibus_services.text.lexicon import Lexicon, ReadsText

if TYPE_CHECKING:
    from omnibus_services.runtime.service import Service

EPILOG = list_sources()

log = logging.getLogger(__name__)


def worker(
    context: typer.Context,
    what: Annotated[
        str, typer.Argument(help=f"{SOURCE_HELP}; a name in --stack; a whole stack; voices; or turns.")
    ],
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
    stack: flags.StackFile = None,
    defaults_from: Annotated[
        str | None,
        flags.flag(
            "defaults-from", "The stack that names the default models and the lexicon, if not --stack."
        ),
    ] = None,
    stage: Annotated[str | None, flags.flag("stage", "One stage of a model that has several.")] = None,
    managed: Annotated[
        bool,
        flags.flag("managed", "Run it under a manager, so that it can be unloaded and reloaded."),
    ] = False,
    health_file: Annotated[
        Path | None, flags.flag("health-file", "Touch this every 2 s once ready, for a health check.")
    ] = None,
    gpu_locks: Annotated[
        Path | None,
        flags.flag("gpu-locks", "A folder, through which the workers that share it divide the GPUs."),
    ] = None,
    gpu_share: Annotated[
        list[float] | None,
        flags.flag(
            "gpu-share", "The part of its GPU's memory that it plans for; again for each rank.", min=0, max=1
        ),
    ] = None,
    store_dir: Annotated[
        Path | None,
        flags.flag(
            "store-dir",
            "For voices: the store_dir of a broker on this machine, to sync it and check it for room.",
            exists=True,
            file_okay=False,
        ),
    ] = None,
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
    """Run one worker alone, or a stack's workers without a gateway."""
    logs.set_up(log_format, log_level, serving=True)
    client = Client(nats, namespace)
    if what == VOICES:
        from omnibus_services.voices.service import VoiceService

        return uvloop.run(VoiceService(client, store_dir).serve(max_jobs, max_queue, health_file))
    if what == TURNS and not (stack and what in Stack.load(stack).workers):
        with heap.importing():
            from omnibus_services.turns.service import TurnService
        detector = TurnService()
        heap.settle()
        # A call cannot wait for another to end, so by default none is queued.
        return uvloop.run(Worker(client, [("detect", detector)], max_jobs, max_queue or 0).run(health_file))
    own_stack, named_stack = _read_stacks(context)
    entries = list(own_stack.workers.values())
    if managed or any(entry.idle_unload for entry in entries) or _is_whole_stack(what, stack):
        from omnibus_deploy.manager.plan import Planner
        from omnibus_deploy.manager.standalone import run_manager

        planner = Planner(partial(_read_stacks, context, is_reload=True), stage, gpu_locks, gpu_share or ())
        plan = planner.plan(own_stack, named_stack)
        return asyncio.run(run_manager(client, planner, plan, health_file, log_format, log_level))
    ((name, entry),) = own_stack.workers.items()
    services: list[Service]
    if isinstance(entry, PipelineEntry):
        services = [PipelineStage(entry, client)]
    else:
        family, spec = entry.resolve(name, stage=stage)
        if stage is None and len(family.stages) > 1:
            raise SetupError(
                f"{name} needs a worker for each of its stages. Give --stage: {format_list(family.stages)}."
            )
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Otherwise Ctrl-C would wait for the loader thread.
        spec = claim_gpu(gpu_locks, family, spec) if gpu_locks else with_shares(spec, gpu_share or [1.0])
        with heap.importing():
            family.import_modules(spec)
        services = family.services(spec, client)
        for service in services:
            if isinstance(service, ReadsText):
                service.use_lexicon(Lexicon(own_stack.lexicon | named_stack.lexicon))
        heap.settle()
    named = [(name, service) for service in services]
    uvloop.run(Worker(client, named, entry.max_jobs, entry.max_queue, named_stack.info).run(health_file))


def _read_stacks(context: typer.Context, is_reload: bool = False) -> tuple[Stack, Stack]:
    """Return the stack to run, and the one whose models and defaults go on the cards."""
    params = context.params
    what, stack, defaults_from = params["what"], params["stack"], params["defaults_from"]
    if _is_whole_stack(what, stack):
        named_stack = own_stack = Stack.from_sources([what])
    else:
        full_stack = Stack.load(stack) if stack else Stack.from_sources([what])
        if what not in full_stack.workers and is_reload:  # The edit has removed this worker's model.
            return Stack(), full_stack
        if what not in full_stack.workers:
            raise SetupError(
                f"A worker runs one model of a stack: omnibus worker NAME --stack FILE. "
                f"Names: {format_list(full_stack.workers)}."
            )
        own_stack = full_stack.one_replica_of(what)
        # A worker that is renamed or has no stack must not pass for a stack's default model.
        named_stack = full_stack if stack and not params["served_model_name"] else Stack()
    if chain := own_stack.pipelines.get(what) if len(own_stack.workers) == 1 else None:
        limits = {key: params[key] for key in ("max_jobs", "max_queue") if params[key] is not None}
        own_stack = Stack(pipelines={params["served_model_name"] or what: chain.model_copy(update=limits)})
        own_stack.unload_when_idle(params["idle_unload"])
    else:
        apply_worker_flags(own_stack, context)
    if (
        defaults_from
        and defaults_from.lower().endswith(".toml")
        and not Path(defaults_from).expanduser().exists()
    ):
        # Compose names one stack to every service, and a file may be mounted in the gateway alone.
        log.warning(
            "%s is not here, so this worker knows neither its defaults nor its lexicon.", defaults_from
        )
    elif defaults_from:
        named_stack = Stack.load(defaults_from)
    return own_stack, named_stack


def _is_whole_stack(what: str, stack: str | None) -> bool:
    """A shipped stack may have the name of its one model, which then stands for the model."""
    if not find_stack_file(what) or (stack and what in Stack.load(stack).workers):
        return False
    return what not in Stack.from_sources([what]).workers

"""`omnibus worker` runs one worker alone."""

import logging
import signal
from itertools import cycle
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from omnibus import Client
from omnibus.errors import SetupError, format_list
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.transport.broker import DEFAULT_URL
from omnibus_deploy import heap, logs
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.server_common import SOURCE_HELP, apply_worker_flags, list_sources
from omnibus_deploy.stack.config import TURNS, VOICES, Stack
from omnibus_deploy.supervisor.gpu_locks import claim_gpu
from omnibus_services.pipeline.stage import PipelineStage
from omnibus_services.runtime.worker import Worker
from omnibus_services.spec import ModelSpec, Rank
from omnibus_services.text.lexicon import Lexicon, ReadsText

EPILOG = list_sources()

log = logging.getLogger(__name__)


def worker(
    context: typer.Context,
    what: Annotated[str, typer.Argument(help=f"{SOURCE_HELP}; a name in --stack; voices; or turns.")],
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
    gpu_memory_utilization: flags.GpuMemory = None,
    enforce_eager: flags.EnforceEager = None,
    kernels: flags.Kernels = None,
    omni: flags.Omni = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    deploy_config: flags.DeployConfig = None,
) -> None:
    """Run one worker alone."""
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
    full_stack = Stack.load(stack) if stack else Stack.from_sources([what])
    # A worker that is renamed or has no stack must not pass for a stack's default model.
    info = full_stack.info if stack and not served_model_name else None
    lexicon = full_stack.lexicon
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
        info, lexicon = named_stack.info, lexicon | named_stack.lexicon
    if chain := full_stack.pipelines.get(what):
        limits = max_jobs or chain.max_jobs, chain.max_queue if max_queue is None else max_queue
        return uvloop.run(
            Worker(client, [(served_model_name or what, PipelineStage(chain, client))], *limits, info).run(
                health_file
            )
        )
    if what not in full_stack.models:
        raise SetupError(
            f"A worker runs one model of a stack: omnibus worker NAME --stack FILE. "
            f"Names: {format_list(full_stack.workers)}."
        )
    own_stack = Stack(models={what: full_stack.models[what]})
    apply_worker_flags(own_stack, context)
    ((name, entry),) = own_stack.models.items()
    family, spec = entry.resolve(name, stage=stage)
    if stage is None and len(family.stages) > 1:
        raise SetupError(
            f"{name} needs a worker for each of its stages. Give --stage: {format_list(family.stages)}."
        )
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Otherwise Ctrl-C would wait for the loader thread.
    spec = claim_gpu(gpu_locks, family, spec) if gpu_locks else _with_shares(spec, gpu_share or [1.0])
    with heap.importing():
        family.import_modules(spec)
    services = [(name, service) for service in family.services(spec, client)]
    for _, service in services:
        if isinstance(service, ReadsText):
            service.use_lexicon(Lexicon(lexicon))
    heap.settle()
    uvloop.run(Worker(client, services, entry.max_jobs, entry.max_queue, info).run(health_file))


def _with_shares(spec: ModelSpec, shares: list[float]) -> ModelSpec:
    if len(shares) not in (1, count := len(spec.ranks)):
        raise SetupError(f"Give --gpu-share once, or once for each rank, of which {spec.name} has {count}.")
    return spec.placed_on([Rank(rank.device, share) for rank, share in zip(spec.ranks, cycle(shares))])

"""Turns a stack into what each of its workers is started with."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from omnibus.errors import SetupError
from omnibus_deploy.manager.memory import ram_needs
from omnibus_deploy.stack.config import Stack, worker_label
from omnibus_deploy.supervisor.gpu_locks import claim_gpu
from omnibus_deploy.supervisor.gpus import place_workers, wants_gpu, with_shares
from omnibus_services.registry import Family
from omnibus_services.spec import ModelSpec, SettingError

Workers = dict[str, tuple[Family, ModelSpec]]  # The keys are labels.
Placement = tuple[Workers, dict[str, ModelSpec]]  # These are the GPU workers, and their specs once placed.
_PROCESS_BYTES = 100_000_000  # A worker takes about this much beside its model.


@dataclass(frozen=True)
class WorkerPlan:
    """Two plans are equal if a worker that was started for one also serves the other."""

    label: str
    model: str
    stage: str
    stack: Stack  # This holds the model alone.
    flags: tuple[str, ...] = ()
    idle_unload: float | None = field(default=None, compare=False)
    needs: dict[str, int] = field(default_factory=dict, compare=False)  # These are bytes, by pool of memory.
    parts: tuple[str, ...] = field(default=(), compare=False)  # A pipeline calls these models.
    gpus: frozenset[str] = field(default=frozenset(), compare=False)
    problem: str | None = None  # Its files could not be fetched.


@dataclass(frozen=True)
class StackPlan:
    workers: list[WorkerPlan]
    named: Stack  # The workers put this stack's models and defaults on their cards.
    placement: Placement


class Planner:
    def __init__(
        self,
        read: Callable[[], tuple[Stack, Stack]],
        stage: str | None = None,
        gpu_locks: Path | None = None,
        gpu_shares: Sequence[float] = (),
    ) -> None:
        """`read` returns the stack to run and the one to name on the cards, as their files are now."""
        self._read, self._stage, self._gpu_locks, self._gpu_shares = read, stage, gpu_locks, gpu_shares
        self._claims = ExitStack()
        self._placement: Placement = {}, {}
        self._lock = threading.RLock()  # An aborted reload may still be planning on its thread.

    def plan_again(self) -> StackPlan:
        with self._lock:
            return self.plan(*self._read())

    def revert_to(self, plan: StackPlan) -> None:
        """Claim the GPUs of the running workers again, after a reload that was refused."""
        with self._lock:
            if self._placement != plan.placement and self._gpu_locks:
                workers, specs = plan.placement
                self._claim({label: (family, specs[label]) for label, (family, _) in workers.items()})
            self._placement = plan.placement

    def plan(self, stack: Stack, named: Stack) -> StackPlan:
        """Download the models and divide the GPUs. A model whose files fail gets a plan that says so."""
        workers = {
            label: (family, spec)
            for name, entry in stack.models.items()
            for label, (family, spec) in entry.resolve_workers(name).items()
            if not self._stage or spec.stage == entry.resolve(name, stage=self._stage)[1].stage
        }
        sizes, problems = {}, {}
        for label, (family, spec) in workers.items():
            try:
                sizes[label] = family.weight_bytes(spec)
            except SettingError:
                raise
            except SetupError as error:
                problems[label] = str(error)
        weighted = [label for label, (_, spec) in workers.items() if spec.stage != "pipeline"] or [*workers]
        if problems and problems.keys() >= {*weighted}:
            raise SetupError(problems[weighted[0]])
        placed = self._place({label: workers[label] for label in sizes if wants_gpu(*workers[label])})
        plans = []
        for label, (family, spec) in workers.items():
            spec = placed.get(label, spec)
            spec = with_shares(spec, self._gpu_shares) if self._gpu_shares else spec
            stage, entry = spec.stage or family.stages[0], stack.models[spec.name]
            own = Stack(
                models={spec.name: entry.model_copy(update={"idle_unload": None})},
                lexicon=stack.lexicon | named.lexicon if stage in ("tts", "pipeline") else {},
            )
            weights = 0 if spec.gpu_bytes else sizes.get(label, 0)
            plans.append(
                WorkerPlan(
                    label,
                    spec.name,
                    stage,
                    own,
                    _flags(spec),
                    entry.idle_unload,
                    ram_needs(_PROCESS_BYTES + weights) | spec.gpu_bytes,
                    gpus=frozenset(spec.gpu_bytes),
                    problem=problems.get(label),
                )
            )
        plans += [
            WorkerPlan(
                worker_label(name, replica, chain.replicas),
                name,
                "pipeline",
                Stack(pipelines={name: chain.model_copy(update={"idle_unload": None})}),
                idle_unload=chain.idle_unload,
                needs=ram_needs(_PROCESS_BYTES),
                parts=tuple(chain.models.values()),
            )
            for name, chain in stack.pipelines.items()
            for replica in range(chain.replicas)
        ]
        return StackPlan(plans, named, self._placement)

    def _place(self, workers: Workers) -> dict[str, ModelSpec]:
        """A reload keeps the GPUs as they are divided, unless it changes a model that runs on one."""
        if workers != self._placement[0]:
            self._placement = workers, self._claim(workers) if self._gpu_locks else place_workers(workers)
        return self._placement[1]

    def _claim(self, workers: Workers) -> dict[str, ModelSpec]:
        """The manager holds its workers' claims, so an unloaded model keeps its GPU and its share."""

        def claim(worker: tuple[Family, ModelSpec]) -> ModelSpec:
            assert self._gpu_locks
            return claim_gpu(self._gpu_locks, *worker, self._claims)

        self._claims.close()
        with ThreadPoolExecutor(len(workers) or 1) as threads:  # Each claim waits for the others.
            return dict(zip(workers, threads.map(claim, workers.values()), strict=True))


def _flags(spec: ModelSpec) -> tuple[str, ...]:
    devices = ",".join(rank.device for rank in spec.ranks if rank.device)
    shares = [rank.gpu_share for rank in spec.ranks]
    return (
        *(["--device", devices] if devices else []),
        *(word for share in shares if min(shares) < 1 for word in ("--gpu-share", str(share))),
        *(["--stage", spec.stage] if spec.stage else []),
    )

"""Reads stack files, which say which models to run and what the gateway calls them."""

import logging
import re
import tomllib
from collections.abc import Sequence
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, create_model

from omnibus.errors import SetupError, format_list
from omnibus.marks import MAX_LABEL_CHARACTERS, MAX_VALUE_CHARACTERS
from omnibus.protocol.cards import StackInfo
from omnibus.protocol.kinds import KINDS
from omnibus.protocol.subjects import model_token
from omnibus.suggestions import closest_name, did_you_mean, is_typo
from omnibus_services.pipeline.stage import PipelineConfig
from omnibus_services.registry import Family, family_by_name, family_of
from omnibus_services.spec import ModelSpec, Rank, check_readable, read_settings

VOICES = "voices"  # Every stack runs this service.
TURNS = "turns"
SHIPPED_STACKS_DIR = Path(__file__).parent / "stacks"
# A model is unloaded after this long without a request. 0 keeps it loaded, whatever --idle-unload says.
IdleSeconds = Annotated[float | None, Field(ge=0, allow_inf_nan=False)]

log = logging.getLogger(__name__)


class ModelEntry(BaseModel):
    """This is a `[models.NAME]` table. Any further keys are the family's options."""

    model_config = ConfigDict(extra="allow")

    source: str = Field(min_length=1)
    replicas: int = Field(default=1, ge=1)
    # A list gives each replica a device, and a table gives each stage one. Commas separate those of ranks.
    device: str | list[str] | dict[str, str] | None = None
    # A thinker is split over this many GPUs. With "auto", that is two if one is left over, and otherwise one.
    tensor_parallel: PositiveInt | Literal["auto"] = 1
    dtype: str | None = None
    max_jobs: int | None = Field(default=None, ge=1)
    max_queue: int | None = Field(default=None, ge=0)
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    enforce_eager: bool = False
    kernels: bool = True
    idle_unload: IdleSeconds = None

    def resolve(self, name: str, replica: int = 0, stage: str | None = None) -> tuple[Family, ModelSpec]:
        """Find the family and build the spec. A gateway, which may lack the files, never calls this."""
        if self.source == name:  # The source may have defaulted because its key is misspelt.
            misspelt = get_close_matches("source", self.model_extra or ())
            read_settings(ModelEntry, {"source": name} | dict.fromkeys(misspelt), f"[models.{name}]")
        family = family_of(self.source, shipped_stacks() if self.source == name else ())
        all_settings = create_model("Settings", __base__=(ModelEntry, family.options))
        read_settings(all_settings, self.model_dump(), f"[models.{name}]")
        device = self.device
        for stage_name in (stage, *(device if isinstance(device, dict) else ())):
            if stage_name not in (None, *family.stages):
                raise SetupError(f"{name} has no stage {stage_name!r}. It has: {format_list(family.stages)}.")
        device = device.get(stage or family.stages[0]) if isinstance(device, dict) else device
        devices: Sequence[str | None] = device if isinstance(device, list) else [device] * self.replicas
        if len(devices) != self.replicas:
            raise SetupError(
                f"[models.{name}]: device lists {len(devices)}, but replicas is {self.replicas}."
            )
        if self.tensor_parallel != 1 and not _can_split(family):
            raise SetupError(
                f"{name} is no thinker that Omnibus runs itself, so it cannot be split over GPUs. "
                "Leave out tensor_parallel and --tensor-parallel-size, and use replicas."
            )
        stage = stage if len(family.stages) > 1 else None
        size = self.tensor_parallel if (stage or family.stages[0]) == "thinker" else 1
        ranks = _ranks_on(devices[replica], size, f"{name} {stage}" if stage else name)
        return family, ModelSpec(
            name=name,
            source=self.source,
            device=ranks[0].device,
            followers=tuple(ranks[1:]),
            may_split=size == "auto" and devices[replica] in (None, "cuda"),
            dtype=self.dtype,
            gpu_memory_utilization=self.gpu_memory_utilization,
            enforce_eager=self.enforce_eager,
            kernels=self.kernels,
            options=self.model_extra or {},
            stage=stage,
        )

    def resolve_workers(self, name: str) -> dict[str, tuple[Family, ModelSpec]]:
        """Resolve every stage and replica of the model, keyed by its label in the log."""
        stages, workers = self.resolve(name)[0].stages, {}
        for stage, replica in product(stages, range(self.replicas)):
            label = worker_label(f"{name} {stage}" if len(stages) > 1 else name, replica, self.replicas)
            workers[label] = self.resolve(name, replica, stage)
        return workers


def _can_split(family: Family) -> bool:
    return family.torch and "thinker" in family.stages


def _ranks_on(device: str | None, size: int | Literal["auto"], worker: str) -> list[Rank]:
    names = [name.strip() for name in device.split(",")] if device else []
    count = max(1, len(names)) if size == "auto" else size
    if count == 1 and len(names) > 1:
        raise SetupError(
            f"{worker} runs on one device, not on {device!r}. Only a thinker can have several, "
            "with tensor_parallel or --tensor-parallel-size."
        )
    if count == 1 or set(names) == {"cpu"}:
        return [Rank(names[0] if names else None)] * count
    if names in ([], ["cuda"]):
        return [Rank(device), *[Rank()] * (count - 1)]
    if not len(set(names)) == len(names) == count or not all(re.fullmatch(r"cuda:\d+", n) for n in names):
        raise SetupError(
            f"{worker} is split over {count} GPUs, but its device is {device!r}. "
            "Leave the device out, or name a different GPU for each rank, as in cuda:0,cuda:1."
        )
    return [*map(Rank, names)]


def worker_label(name: str, replica: int, replicas: int) -> str:
    return f"{name} worker" + f" {replica + 1}" * (replicas > 1)


class PipelineEntry(PipelineConfig):
    """This is a `[pipelines.NAME]` table."""

    replicas: int = Field(default=1, ge=1)
    max_jobs: int | None = Field(default=None, ge=1)
    max_queue: int | None = Field(default=None, ge=0)
    idle_unload: IdleSeconds = None


class _Sections(BaseModel):
    models: dict[str, dict[str, Any]] = {}
    pipelines: dict[str, dict[str, Any]] = {}
    defaults: dict[str, Any] = {}
    aliases: dict[str, Any] = {}
    lexicon: dict[str, Any] = {}


_Defaults = create_model("Defaults", **dict[str, Any]({kind.name: (str | None, None) for kind in KINDS}))


class Aliases(BaseModel):
    models: dict[str, str] = {}
    voices: dict[str, str] = {}


class Stack(BaseModel):
    models: dict[str, ModelEntry] = {}
    pipelines: dict[str, PipelineEntry] = {}
    defaults: dict[str, str] = {}  # The keys are the names of kinds.
    aliases: Aliases = Aliases()
    lexicon: dict[str, str] = {}

    @property
    def workers(self) -> dict[str, ModelEntry | PipelineEntry]:
        return {**self.models, **self.pipelines}

    @property
    def info(self) -> StackInfo:
        return StackInfo(models=list(self.workers), defaults=self.defaults)

    @classmethod
    def from_sources(cls, sources: Sequence[str]) -> Self:
        """Build one stack from the command line's models, shipped stacks and stack files."""
        stack = cls()
        for source in filter(VOICES.__ne__, sources):
            path = find_stack_file(source)
            stack._add(
                cls.read(path)
                if path
                else cls(models={source: _parse_entry({"source": source}, Path(), source)})
            )
        return stack

    @classmethod
    def load(cls, name: str) -> Self:
        """Load a stack file, a folder or a shipped stack, for `--stack`, which takes no model's name."""
        if not (find_stack_file(name) or Path(name).expanduser().is_dir()):
            shipped = shipped_stacks()
            raise SetupError(
                f"--stack takes a .toml file, a folder or a shipped stack ({', '.join(shipped)}), "
                f"not {name!r}.{did_you_mean(closest_name(name, shipped))}"
            )
        return cls.from_sources([name])

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise SetupError(f"Cannot read the stack file {path}: {error.strerror}.") from None
        except ValueError as error:
            raise SetupError(f"{path} is not TOML in UTF-8: {error}.") from None
        sections = read_settings(_Sections, table, str(path))
        return cls(
            models={
                name: _parse_entry({"source": name} | settings, path.parent, f"{path}: [models.{name}]")
                for name, settings in sections.models.items()
            },
            pipelines={
                name: read_settings(PipelineEntry, settings, f"{path}: [pipelines.{name}]")
                for name, settings in sections.pipelines.items()
            },
            defaults=read_settings(_Defaults, sections.defaults, f"{path}: [defaults]").model_dump(
                exclude_none=True
            ),
            aliases=_read_aliases(sections.aliases, path),
            lexicon=_check_lexicon(sections.lexicon, f"{path}: [lexicon]"),
        )

    def write(self, path: Path) -> None:
        path.write_text(tomli_w.dumps(self.model_dump(exclude_none=True)), encoding="utf-8")

    def override(self, flags: dict[str, Any]) -> None:
        """Flags from the command line win over the file, for every model."""
        given = {key: value for key, value in flags.items() if value is not None}
        for name, entry in self.models.items():
            self.models[name] = _parse_entry(entry.model_dump() | given, Path(), "The command line")

    def limit_batches(self, count: int) -> None:
        """Let each model compute `count` requests in a step. One that has no batches runs so many jobs."""
        for name, entry in self.models.items():
            batches = "max_batch" in entry.resolve(name)[0].options.model_fields
            settings = {"max_batch": count, "max_jobs": None} if batches else {"max_jobs": count}
            self.models[name] = entry.model_copy(update=settings)

    def limit_contexts(self, length: int | None) -> None:
        """Set the thinkers' `max_context`, or with none, the speech models'. None restores the default."""
        families = {name: entry.resolve(name)[0] for name, entry in self.models.items()}
        names = [name for name, family in families.items() if "max_context" in family.options.model_fields]
        if not names:
            log.warning("Warning: --max-model-len does nothing, since no model here has a context to set.")
        # A speech model's context holds one segment, so a length that suits a chat would waste its memory.
        for name in [name for name in names if "thinker" in families[name].stages] or names:
            settings = self.models[name].model_dump(exclude={"max_context"})
            if length:
                settings["max_context"] = length
                read_settings(families[name].options, {"max_context": length}, f"--max-model-len for {name}")
            self.models[name] = ModelEntry(**settings)

    def unload_when_idle(self, seconds: float | None) -> None:
        """A model's own `idle_unload` wins, so that one can be kept loaded."""
        for entry in self.workers.values():
            entry.idle_unload = seconds if entry.idle_unload is None else entry.idle_unload

    def one_replica_of(self, name: str) -> Self:
        """Return a stack of that model or pipeline alone, with the same lexicon."""
        entry = self.workers[name].model_copy(update={"replicas": 1})
        if isinstance(entry, PipelineEntry):
            return type(self)(pipelines={name: entry})
        entry.device = next(iter(entry.device), None) if isinstance(entry.device, list) else entry.device
        return type(self)(models={name: entry}, lexicon=self.lexicon)

    def split_thinkers(self, size: int) -> None:
        """Set every thinker's `tensor_parallel`. With no thinker, every model gets it, and refuses it."""
        thinkers = [entry for entry in self.models.values() if _can_split(family_of(entry.source))]
        for entry in thinkers or self.models.values():
            entry.tensor_parallel = size

    def rename_only_model(self, name: str) -> None:
        if len(self.models) != 1:
            raise SetupError("--served-model-name names one model. Name several in a stack file.")
        ((old, entry),) = self.models.items()
        self.models = {name: entry}
        self._redirect(old, name)

    def swap_thinker(self, source: str) -> None:
        """Replace the thinker of every pipeline, and drop the models that it replaces."""
        if not self.pipelines:
            raise SetupError(
                "--thinker changes a pipeline, and this stack has none. Name the model without the flag."
            )
        for old in {entry.thinker for entry in self.pipelines.values()} - {source}:
            self.models.pop(old, None)
            self._redirect(old, source)
        if source not in self.models:
            self._add(type(self)(models={source: _parse_entry({"source": source}, Path(), source)}))

    def remove_models(self, models: set[str]) -> set[str]:
        """Remove the models and the pipelines that need them, and return all the removed names."""
        removed = models | {
            name for name, entry in self.pipelines.items() if models & {*entry.models.values()}
        }
        self.models = {name: entry for name, entry in self.models.items() if name not in removed}
        self.pipelines = {name: entry for name, entry in self.pipelines.items() if name not in removed}
        self.defaults = {kind: name for kind, name in self.defaults.items() if name not in removed}
        return removed

    def check_names(self) -> None:
        """Check that defaults, aliases and pipelines name this stack's models, when it is all that runs."""
        for where, name in self._targets().items():
            if name not in self.workers:
                raise SetupError(self._describe_missing(where, name))
        for pipeline, entry in self.pipelines.items():
            for stage, name in entry.models.items():
                matching = [
                    key for key, model in self.models.items() if stage in model.resolve(key)[0].stages
                ]
                if name not in matching:
                    raise SetupError(
                        f"[pipelines.{pipeline}] {stage}: {name!r} is no {stage} of the stack, "
                        f"which has: {format_list(matching) or 'none'}." + self._suggest(name, matching)
                    )

    def check_for_typos(self) -> None:
        """Check defaults and aliases for a gateway, which may also serve models that its stack lacks."""
        tokens = set(map(model_token, self.workers))
        for where, name in self._targets().items():
            if not tokens or model_token(name) in tokens:
                continue
            problem = self._describe_missing(where, name)
            if not family_by_name(name) and any(is_typo(name, own) for own in self.workers):
                raise SetupError(f'{problem} If that model runs elsewhere, add the line [models."{name}"].')
            log.warning("Warning: %s Its requests fail unless a worker elsewhere serves it.", problem)

    def _targets(self) -> dict[str, str]:
        targets = {f"[defaults] {kind}": name for kind, name in self.defaults.items()}
        return targets | {f"[aliases.models] {alias}": name for alias, name in self.aliases.models.items()}

    def _describe_missing(self, where: str, name: str) -> str:
        problem = f"{where}: {name!r} is not in the stack, which has: {format_list(self.workers) or 'none'}."
        return problem + self._suggest(name, list(self.workers))

    def _suggest(self, name: str, names: list[str]) -> str:
        """Suggest the nearest of `names`. A model's source or alias is easily written for its name."""
        meanings = {entry.source: key for key, entry in self.models.items()} | self.aliases.models
        meanings = {key: key for key in names} | {
            other: key for other, key in meanings.items() if key in names and other not in names
        }
        return did_you_mean(meanings.get(closest_name(name, meanings) or ""))

    def _redirect(self, old: str, new: str) -> None:
        self.defaults = {kind: new if to == old else to for kind, to in self.defaults.items()}
        self.aliases.models = {alias: new if to == old else to for alias, to in self.aliases.models.items()}
        for name, entry in self.pipelines.items():
            changed = {stage: new for stage, to in entry.models.items() if to == old}
            self.pipelines[name] = entry.model_copy(update=changed)

    def _add(self, other: Self) -> None:
        taken = {model_token(name): name for name in self.workers}
        for name in (*other.models, *other.pipelines):
            if name == VOICES:
                raise SetupError(
                    f"A model cannot be called {VOICES!r}, which is the voices service. Rename it."
                )
            if (token := model_token(name)) in taken:
                raise SetupError(
                    f"The models {taken[token]!r} and {name!r} would share a subject. Rename one."
                )
            taken[token] = name
        self.models |= other.models
        self.pipelines |= other.pipelines
        self.defaults = other.defaults | self.defaults
        self.lexicon |= other.lexicon
        self.aliases.models |= other.aliases.models
        self.aliases.voices |= {alias.lower(): voice for alias, voice in other.aliases.voices.items()}


def _check_quotes(entries: dict[str, Any], where: str, example: str) -> None:
    for key, value in entries.items():
        if not isinstance(value, str):  # TOML reads a key with a dot as a table.
            raise SetupError(f"{where}: {key}: Write both sides in quotes, as in {example}.")


def _read_aliases(tables: dict[str, Any], path: Path) -> Aliases:
    for name, entries in tables.items():
        if isinstance(entries, dict):
            _check_quotes(entries, f"{path}: [aliases.{name}]", '"gpt-4.1" = "assistant"')
    return read_settings(Aliases, tables, f"{path}: [aliases]")


def _check_lexicon(entries: dict[str, Any], where: str) -> dict[str, str]:
    _check_quotes(entries, where, '"Node.js" = "node J S"')
    for word, value in entries.items():
        if not (
            0 < len(word.strip()) <= MAX_LABEL_CHARACTERS and 0 < len(value.strip()) <= MAX_VALUE_CHARACTERS
        ):
            raise SetupError(
                f"{where}: {word!r}: A word has 1 to {MAX_LABEL_CHARACTERS} characters, "
                f"and its pronunciation 1 to {MAX_VALUE_CHARACTERS}."
            )
    return entries


def shipped_stacks() -> list[str]:
    return sorted(path.stem for path in SHIPPED_STACKS_DIR.glob("*.toml"))


def find_stack_file(source: str) -> Path | None:
    if source.lower().endswith(".toml"):
        return Path(source).expanduser()
    if source in shipped_stacks():
        return SHIPPED_STACKS_DIR / f"{source}.toml"
    if family_by_name(source):
        return None
    check_readable(folder := Path(source).expanduser())
    return folder / "stack.toml" if (folder / "stack.toml").is_file() else None


def _parse_entry(settings: dict[str, Any], folder: Path, where: str) -> ModelEntry:
    """Resolve paths against `folder`: the source, options named `*_dir`, and the values of tables."""

    def resolve_path(value: Any, always: bool = False) -> Any:
        if isinstance(value, str) and ((path := folder / Path(value).expanduser()).exists() or always):
            return str(path.absolute())
        return value

    common = {key: value for key, value in settings.items() if key in ModelEntry.model_fields}
    source = read_settings(ModelEntry, common, where).source
    paths = {"source": source if family_by_name(source) else resolve_path(source)}
    for key, value in settings.items():
        if isinstance(value, dict) and key != "device":
            paths[key] = {name: resolve_path(entry) for name, entry in value.items()}
        elif key.endswith("_dir"):
            paths[key] = resolve_path(value, always=True)
    return ModelEntry(**settings | paths)

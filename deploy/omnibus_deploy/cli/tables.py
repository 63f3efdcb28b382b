"""Formats what `omnibus status` and `omnibus models` both show."""

from datetime import timedelta

from rich.console import Console

from omnibus.protocol.cards import Usage
from omnibus.protocol.worker_states import WorkerState


def plain_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 1000  # A script needs unwrapped names.
    return console


def format_memory(usage: Usage) -> str:
    on_gpu = f" + {usage.gpu_memory / 1e6:,.0f} MB GPU" if usage.gpu_memory else ""
    return f"{usage.memory / 1e6:,.0f} MB{on_gpu}" if usage.memory else ""


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=max(int(seconds), 0)))


def problem_lines(states: list[WorkerState]) -> list[str]:
    return list(dict.fromkeys(f"{each.model} has failed: {each.problem}" for each in states if each.problem))

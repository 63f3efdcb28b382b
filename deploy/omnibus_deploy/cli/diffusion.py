"""Defines the flags and the progress bar that `omnibus sound` and `omnibus image` share."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import rich.progress
from rich.console import Console

from omnibus import Frame, Progress, Stream
from omnibus.transport.stream import report_progress
from omnibus_deploy.cli import flags

NegativePromptFlag = Annotated[str | None, flags.flag("negative-prompt", "What to steer away from.")]
Steps = Annotated[int | None, flags.flag("steps", "Denoising steps; by default, the model's number.")]
GuidanceScale = Annotated[float | None, flags.flag("guidance", "How closely to follow the text.")]


@asynccontextmanager
async def with_progress_bar(stream: Stream) -> AsyncIterator[AsyncIterator[Frame]]:
    columns = (
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    bar = rich.progress.Progress(
        "Denoising", *columns, console=Console(stderr=True), speed_estimate_period=300
    )
    task = bar.add_task("")

    async def show(progress: Progress) -> None:
        bar.update(task, completed=progress.step, total=progress.total)
        bar.start()  # The bar starts only now, so that a refused request shows just its error.

    try:
        async with stream as frames:
            yield report_progress(frames, show)
    finally:
        if bar.live.is_started:
            bar.stop()

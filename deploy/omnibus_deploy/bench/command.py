"""Parses the flags of `omnibus bench`, and reports as a table, JSON and a plot."""

import io
import json
from collections import Counter
from dataclasses import asdict
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
import uvloop
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from omnibus.errors import SetupError
from omnibus_deploy.bench import loadgen
from omnibus_deploy.bench.loadgen import RequestResult
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.client_common import output_format, write_output
from omnibus_deploy.cli.text_file import read_text_file

_TEXTS = (
    "Thanks for calling. How can I help?",
    "Your order left the warehouse this morning, and should reach you on Thursday.",
    "One moment, please.",
    "The road north is closed, so take the second exit and follow the river until you see the bridge.",
    "I have moved the meeting to the afternoon. Shall I tell the others?",
)
_PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


def bench(
    url: Annotated[str, flags.flag("url", "The server, with or without /v1.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, flags.flag("model", "By default, the server's choice.")] = None,
    voice: flags.VoiceFlag = None,
    requests: Annotated[int, flags.flag("requests", "How many to measure.", "-n", min=1)] = 50,
    concurrency: Annotated[
        int | None, flags.flag("concurrency", "Listeners who each ask in turn; by default, 1.", "-c", min=1)
    ] = None,
    rate: Annotated[
        float | None, flags.flag("rate", "In their place, Poisson arrivals a second.", min=0.001)
    ] = None,
    text: Annotated[list[str] | None, flags.flag("text", "What to say; give it again for several.")] = None,
    file: Annotated[Path | None, flags.flag("file", "A text a line.", exists=True, dir_okay=False)] = None,
    extra_body: Annotated[str, flags.flag("extra-body", "A JSON object of further fields.")] = "{}",
    # This does not read OMNIBUS_API_KEY, because our own stack's key must not go to another server.
    api_key: Annotated[
        str | None, flags.flag("api-key", "The server's key.", envvar="OMNIBUS_BENCH_API_KEY")
    ] = None,
    sample_rate: Annotated[
        int, flags.flag("sample-rate", "Of the server's pcm, if it sends no X-Sample-Rate.", min=1)
    ] = 24_000,
    timeout: Annotated[float, flags.flag("timeout", "Seconds of silence that fail a request.", min=0.1)] = 60,
    seed: Annotated[int, flags.flag("seed", "Of the arrivals.")] = 0,
    json_file: Annotated[
        Path | None, flags.flag("json", "Write all figures here; - is standard output.", allow_dash=True)
    ] = None,
    plot: Annotated[Path | None, flags.flag("plot", "Draw them: a .png, .svg or .pdf file.")] = None,
) -> None:
    """Put load on a speech server, ours or any other with OpenAI's API."""
    if rate and concurrency:
        raise SetupError("Give --concurrency or --rate, not both.")
    if not url.startswith(("http://", "https://")):
        raise SetupError("--url starts with http:// or https://.")
    if plot and not find_spec("matplotlib"):
        raise SetupError("--plot needs the extra `plot`: pip install 'omnibus-serve[plot]'")
    plot_format = plot and output_format(plot, ["png", "svg", "pdf"])
    if json_file:
        output_format(json_file, ["json"])
    texts = [*(text or ()), *filter(str.strip, read_text_file(file).splitlines() if file else ())] or _TEXTS
    fields = {"model": model, "voice": voice, "response_format": "pcm", "stream_format": "audio"}
    target = loadgen.Target(
        url.rstrip("/").removesuffix("/audio/speech").removesuffix("/v1") + "/v1/audio/speech",
        {"Authorization": f"Bearer {flags.split_values([api_key])[0]}"} if api_key else {},
        {key: value for key, value in (fields | _parse_extra_body(extra_body)).items() if value is not None},
        sample_rate,
        timeout,
    )
    (warm_up,) = uvloop.run(loadgen.run(target, texts[:1], 1, None, seed, lambda: None))
    if warm_up.error:
        raise SetupError(f"A first request to {target.url} failed: {warm_up.error}")
    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=2) as progress:
        bar, work = progress.add_task("Requests", total=requests), list(islice(cycle(texts), requests))
        results = uvloop.run(
            loadgen.run(target, work, concurrency or 1, rate, seed, lambda: progress.advance(bar))
        )
    summary = ({"rate": rate} if rate else {"concurrency": concurrency or 1}) | summarize(results)
    _print_summary(summary, Console(markup=False, emoji=False, highlight=False, stderr=str(json_file) == "-"))
    if json_file:
        report = summary | {"results": list(map(asdict, results))}
        write_output(json_file, io.BytesIO(json.dumps(report, indent=1).encode() + b"\n"))
    if plot and plot_format:
        write_output(plot, _plot(results, plot_format))
    raise typer.Exit(bool(summary["errors"]))


def _parse_extra_body(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise SetupError("""--extra-body takes a JSON object, such as '{"stream": true}'.""") from None


def summarize(results: list[RequestResult]) -> dict[str, Any]:
    """Compute the report. Its timings cover only the requests that succeeded."""
    succeeded = [result for result in results if not result.error]
    seconds = max(result.started + result.seconds for result in results)

    def percentiles(values: list[Any]) -> dict[str, float]:
        return {name: float(np.percentile(values, rank)) for name, rank in _PERCENTILES.items() if values}

    return {
        "requests": len(results),
        "seconds": seconds,
        "first_audio": percentiles([result.first_audio for result in succeeded]),
        "real_time_factor": percentiles([result.seconds / result.audio_seconds for result in succeeded]),
        "audio_seconds_per_second": sum(result.audio_seconds for result in succeeded) / seconds,
        "gaps": sum(result.gaps for result in succeeded),
        "requests_with_gaps": sum(result.gaps > 0 for result in succeeded),
        "errors": len(results) - len(succeeded),
        "error_kinds": dict(Counter(result.error for result in results if result.error)),
    }


def _print_summary(summary: dict[str, Any], console: Console) -> None:
    table = Table("", box=None, pad_edge=False)
    for name in _PERCENTILES:
        table.add_column(name, justify="right")
    table.add_row("First audio (ms)", *(f"{1000 * n:,.0f}" for n in summary["first_audio"].values()))
    table.add_row("Real-time factor", *(f"{n:.3f}" for n in summary["real_time_factor"].values()))
    console.print(
        table,
        f"{summary['requests']} requests in {summary['seconds']:.1f} s: "
        f"{summary['audio_seconds_per_second']:.1f} s of audio a second",
        f"Gaps: {summary['gaps']}, in {summary['requests_with_gaps']} requests",
        f"Errors: {summary['errors']}",
        *(f"  {count} x {kind}" for kind, count in summary["error_kinds"].items()),
        sep="\n",
    )


def _plot(results: list[RequestResult], file_format: str) -> io.BytesIO:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    over_time, cdf = figure.subplots(1, 2)
    succeeded = [result for result in results if not result.error]
    for label, marker, colour, group in (
        ("no gap", "o", "tab:blue", [result for result in succeeded if not result.gaps]),
        ("with gaps", "^", "tab:orange", [result for result in succeeded if result.gaps]),
        ("failed", "x", "tab:red", [result for result in results if result.error]),
    ):
        times = [1000 * (result.first_audio or result.seconds) for result in group]
        over_time.scatter(
            [r.started for r in group], times, 14, colour, marker, label=f"{label} ({len(group)})"
        )
    over_time.set(xlabel="Asked at (s)", ylabel="First audio (ms)", ylim=0)
    over_time.legend()
    if succeeded:
        cdf.ecdf([1000 * (result.first_audio or 0) for result in succeeded])
    cdf.set(xlabel="First audio (ms)", ylabel="Share of requests", xlim=0)
    figure.savefig(file := io.BytesIO(), format=file_format, dpi=120)
    file.seek(0)
    return file

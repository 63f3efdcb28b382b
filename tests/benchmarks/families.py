"""Speech families through HTTP on a CPU, on random weights of the real widths with four-layer backbones.

    .venv/bin/python -m tests.benchmarks.families [KIND ...] [--peer PYTHON]

PYTHON is that of an environment in which transformers runs Higgs v2 (docs/testing.md).
"""

import argparse
import asyncio
import base64
import tempfile
import time
from pathlib import Path

from tests.benchmarks.listeners import listen
from tests.benchmarks.report import heading, ms, report
from tests.parity.recorded import run_reference_library
from tests.support.families import having
from tests.support.processes import Site
from tests.support.reference_audio import make_reference_audio
from tests.support.texts import EIGHT
from tests.support.traits import Codec, Head

# These are the kinds whose builders have the published sizes.
KINDS = {kind.name: kind for kind in having("billions")}
LONG_SECONDS = 10


def requests(kind, seconds, count, mark):
    """No text comes twice. These tokenizers have a token a letter, and real ones about four a second."""
    fields = {"max_new_tokens": round(seconds * kind.frame_rate), "seed": 1}
    if kind.needs_reference:
        clip = base64.b64encode(make_reference_audio(kind.reference_rate, 1.3)).decode()
        fields |= {"ref_audio": f"data:audio/wav;base64,{clip}", "ref_text": "Ah."}
    return [{"input": f"{mark}{n} {EIGHT[n]}"[: round(4 * seconds)]} | fields for n in range(count)]


async def timed(port, batch):
    """Return the seconds that the batch took, the seconds of its audio, and one time to first audio."""
    started = time.perf_counter()
    heard = await asyncio.gather(*(listen(port, "model", each.pop("input"), **each) for each in batch))
    return time.perf_counter() - started, sum(each.seconds for each in heard), heard[0].first_audio


async def bench(site, kind, flags):
    checkpoint = kind.build(site.folder / "checkpoint", size="cut", ends=False)
    worker = site.worker(checkpoint, "--served-model-name", "model", "--device", "cpu")
    port = site.gateway().port
    # This warms up the worker, and encodes any reference audio.
    await timed(port, [each | {"max_new_tokens": 1} for each in requests(kind, 1, 1, "W")])
    whole, sound, first = await timed(port, requests(kind, LONG_SECONDS, 1, "A"))
    assert abs(sound - LONG_SECONDS) < 0.1, sound
    ratio = first / whole
    report(
        f"{kind.name}: first audio of 10 s",
        ms(first),
        f"all of it: {whole:.1f} s",
        f"{ratio:.2f} x",
        "0.25 x",
        ratio <= 0.25,
    )

    runs = [
        await timed(port, requests(kind, flags.seconds, count, mark)) for count, mark in ((1, "B"), (8, "C"))
    ]
    alone, eight = (sound / seconds for seconds, sound, _ in runs)
    # A flow is bound by compute, so it gains less from a batch.
    least = 1.5 if kind.head is Head.FLOW or kind.codec is Codec.TOKEN2WAV else 2.5
    ratio = eight / alone
    report(
        f"{kind.name}: seconds of audio a second, eight at once",
        f"{eight:.3f}",
        f"alone: {alone:.3f}",
        f"{ratio:.2f} x",
        f"{least} x",
        ratio >= least,
    )
    worker.kill()

    if kind.in_transformers and flags.peer:
        batches = [requests(kind, seconds, 1, "A") for seconds in (1, LONG_SECONDS)]
        (_, made), (_, theirs), _ = run_reference_library(flags.peer, kind.library, checkpoint, batches)
        assert len(made) == LONG_SECONDS * kind.sample_rate
        ratio = theirs / whole
        report(
            f"{kind.name}: one request",
            f"{whole:.1f} s",
            f"generate: {theirs:.1f} s",
            f"{ratio:.2f} x",
            "1.1 x",
            ratio >= 1.1,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="*", default=KINDS, help=f"of: {', '.join(KINDS)}")
    parser.add_argument("--peer")
    parser.add_argument("--seconds", type=float, default=3.2, help="of each request, alone and among eight")
    flags = parser.parse_args()
    heading("Against", ("torch", "transformers"))
    for name in flags.kinds:
        with tempfile.TemporaryDirectory() as temporary, Site(Path(temporary)) as site:
            asyncio.run(bench(site, KINDS[name], flags))

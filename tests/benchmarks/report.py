"""Prints a benchmark's results as a Markdown table."""

import os
import re
from importlib.metadata import version
from pathlib import Path


def heading(peer, libraries=("onnxruntime",)):
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = cpu[1] if cpu else os.uname().machine
    versions = ", ".join(f"{library} {version(library)}" for library in libraries)
    print(f"{processor}, {os.cpu_count()} cores, {versions}\n")
    print(f"| Measure | Omnibus | {peer} | Result | Target | |\n|---|---|---|---|---|---|")


def ms(seconds):
    return f"{seconds * 1000:,.1f} ms" if seconds < 0.02 else f"{seconds * 1000:,.0f} ms"


def report(measure, ours, peer, result, target, met):
    verdict = "" if met is None else "met" if met else "MISSED"
    print(f"| {measure} | {ours} | {peer} | {result} | {target} | {verdict} |", flush=True)

"""What the Dockerfile would make, read from its text."""

import json
import re

from tests.support.processes import ROOT

IMPORT_EVERYTHING = """
import importlib, pkgutil, omnibus_services
for module in pkgutil.walk_packages(omnibus_services.__path__, "omnibus_services."):
    try:
        importlib.import_module(module.name)
    except ModuleNotFoundError as error:  # Triton comes with torch's CUDA build, and only a GPU loads these.
        if not (error.name == "triton" and module.name.endswith("_triton")):
            raise
"""
SOURCES = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)

_TEXT = (ROOT / "deploy" / "Dockerfile").read_text()
_STAGES = {
    name: (base, body)
    for base, name, body in re.findall(r"FROM (\S+) AS (\S+)\n(.*?)(?=\nFROM|\Z)", _TEXT, re.S)
}


def _lines(stage):
    base, body = _STAGES[stage]
    return (_lines(base) if base in _STAGES else "") + body + "\n"


def image(target):
    lines = _lines(target)
    return {
        "extras": "[torch]" if "-r /requirements/torch.txt" in lines else "",
        "instructions": re.findall(r"^[A-Z]+ (?:.*\\\n)*.*", lines, re.M),
        "apt": [name for line in re.findall(r"apt-get install ([^&]*)", lines) for name in line.split()],
        "folders": re.search(r"mkdir -p ([^&]*)", lines)[1].split(),
        "ENV": dict(re.findall(r"^ENV (\w+)=(\S+)", lines, re.M)),
        "USER": re.findall(r"^USER (.*)", lines, re.M)[-1],
        "ENTRYPOINT": json.loads(re.findall(r"^ENTRYPOINT (.*)", lines, re.M)[-1]),
        "HEALTHCHECK": json.loads(re.findall(r"^HEALTHCHECK .* CMD (.*)", lines, re.M)[-1]),
    }

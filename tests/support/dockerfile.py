"""What the Dockerfile would make, read from its text."""

import json
import re

from tests.support.processes import ROOT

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
    packages = _lines(re.search(r"^COPY --from=(\S+) /opt/omnibus /opt/omnibus$", lines, re.M)[1])
    return {
        "extras": re.findall(r'pip install "/src(.*)"', packages)[-1],
        "sources": [name for line in re.findall(r"^COPY (.*) /src", packages, re.M) for name in line.split()],
        "apt": [name for line in re.findall(r"apt-get install ([^&]*)", lines) for name in line.split()],
        "folders": re.search(r"mkdir -p (.*)", lines)[1].split(),
        "ENV": dict(re.findall(r"^ENV (\w+)=(\S+)", lines, re.M)),
        "USER": re.findall(r"^USER (.*)", lines, re.M)[-1],
        "ENTRYPOINT": json.loads(re.findall(r"^ENTRYPOINT (.*)", lines, re.M)[-1]),
        "HEALTHCHECK": json.loads(re.findall(r"^HEALTHCHECK .* CMD (.*)", lines, re.M)[-1]),
    }

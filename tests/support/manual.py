"""Reads the examples out of the manual."""

import re

from tests.support.processes import ROOT


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)

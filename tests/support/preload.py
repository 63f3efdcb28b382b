"""The fork server imports this module, so that no fork has to import these libraries again."""

import gc
import sys
from importlib import import_module

gc.disable()
for name in (
    "tests.support.stand_ins",
    "omnibus_gateway.app",
    "omnibus_gateway.server",
    "onnx",
    "onnxruntime",
    "rich.console",
    "typer",
    "uvloop",
):
    import_module(name)
gc.freeze()  # Otherwise a fork's first collection would copy every page.
gc.enable()

assert "huggingface_hub" not in sys.modules, "It reads its variables on import, and tests set them later."

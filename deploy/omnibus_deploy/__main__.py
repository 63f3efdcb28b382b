"""Starts the CLI. It is kept apart so that Ctrl-C during the CLI's imports prints no traceback."""

import gc
import os
import sys


def main() -> None:
    # NumPy's idle threads would spin for 2**28 cycles after its import and after each product.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime would report its use to its makers.
    try:
        gc.disable()  # Imports make little garbage, and collecting it takes a tenth of their time.
        from omnibus_deploy.cli import app

        app.main()  # This enables the collector again.
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

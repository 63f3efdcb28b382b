"""Starts the CLI. It is kept apart so that Ctrl-C during the CLI's imports prints no traceback."""

import gc
import sys


def main() -> None:
    try:
        gc.disable()  # Imports make little garbage, and collecting it takes a tenth of their time.
        from omnibus_deploy.cli import app

        app.main()  # This enables the collector again.
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

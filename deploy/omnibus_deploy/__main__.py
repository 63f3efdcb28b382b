"""The entry point, apart from the CLI so that Ctrl-C during its imports prints no traceback."""

import gc
import sys


def main() -> None:
    try:
        gc.disable()  # imports make little garbage, and looking for it takes a tenth of their time
        from omnibus_deploy.cli import app

        app.main()  # which enables it again
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

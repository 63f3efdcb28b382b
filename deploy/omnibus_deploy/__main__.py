"""The entry point, apart from the CLI so that Ctrl-C during its imports prints no traceback."""

import sys


def main() -> None:
    try:
        from omnibus_deploy import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

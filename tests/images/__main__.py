"""Builds the images without a Docker engine, and speaks through them. docs/deploy.md describes it."""

import argparse
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from omnibus_deploy.supervisor.nats_server import find_nats_server
from tests.images import checks
from tests.images.build import LOCAL_BASE, TARGETS, build, make_local_base
from tests.images.containers import leave_the_network
from tests.support.tools import find_tool


def main():
    parser = argparse.ArgumentParser("python -m tests.images", description=__doc__)
    parser.add_argument("--base", help="The base image; by default, one that debootstrap makes.")
    parser.add_argument("--no-cuda", action="store_true", help="Leave out worker-cuda, the largest.")
    options = {"type": shlex.split, "default": [], "metavar": "'OPTIONS'"}
    parser.add_argument("--build-options", **options, help="More options for `buildah bud`.")
    parser.add_argument("--pull-options", **options, help="More for the `buildah run` that gets the models.")
    flags = parser.parse_args()
    programs = ["buildah", "ip", *([] if flags.base else ["debootstrap"])]
    if os.geteuid() or not all(map(shutil.which, programs)):
        parser.error(f"Run this as root on Linux, with these programs installed: {', '.join(programs)}.")
    if not find_tool("Compose"):
        parser.error("Install Compose's client: Docker's compose plugin, or conda-forge's docker-compose.")
    find_nats_server()  # This may download it, which needs the network.
    sys.stdout.reconfigure(line_buffering=True)
    os.umask(0o022)  # The containers' user reads the folders that the checks make.

    targets = [target for target in TARGETS if not (flags.no_cuda and target == "worker-cuda")]
    if not flags.base:
        make_local_base()
    for target in targets:
        build(target, flags.base or LOCAL_BASE, flags.build_options)

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        checks.fill_the_cache(folder, flags.pull_options)
        leave_the_network()
        for service in ("gateway", "piper", "own", *([] if flags.no_cuda else ["own-cuda"])):
            print(f"Checking the contents of the image of {service}")
            checks.check_contents(service, folder)
        print("Checking the default stack")
        speech = checks.check_default_stack(folder)
        print("Checking a stack file of one's own")
        checks.check_own_stack_file(folder)
        print("Checking a checkpoint of one's own")
        checks.check_own_checkpoint("own" if flags.no_cuda else "own-cuda", folder, speech)
    print(f"These images work: {', '.join(targets)}.")


main()

"""Builds the images with Buildah, which needs no daemon."""

import subprocess
import tempfile

from tests.support.processes import ROOT

TARGETS = ("gateway", "worker", "worker-cpu", "worker-cuda")
LOCAL_BASE = "localhost/omnibus-base"


def buildah(*arguments):
    """Run Buildah, and return its output."""
    return subprocess.check_output(["buildah", *map(str, arguments)], text=True).strip()


def tag(target):
    return f"localhost/omnibus-{target}"


def make_local_base():
    """Make a base image from Debian's packages, which needs no container registry, unless there is one."""
    if LOCAL_BASE in buildah("images", "--format", "{{.Name}}").split():
        return
    packages = "--include=ca-certificates,python3-venv,libpython3-dev"
    container = buildah("from", "scratch")
    try:
        with tempfile.TemporaryDirectory() as folder:
            root = f"{folder}/root"
            subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", root], check=True)
            # debootstrap leaves its downloads there, and copies of two of this machine's files.
            clean = "apt-get clean && rm /var/lib/apt/lists/*_* /etc/hostname /etc/resolv.conf"
            subprocess.run(["chroot", root, "sh", "-c", clean], check=True)
            buildah("add", container, root, "/")
        buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        buildah("commit", "--format", "docker", container, LOCAL_BASE)
    finally:
        buildah("rm", container)


def build(target, base, options):
    # The default format, OCI, has no place for a health check.
    command = ["buildah", "bud", "--isolation", "chroot", "--format", "docker", "--layers"]
    command += ["--file", "deploy/Dockerfile", "--build-arg", f"BASE_IMAGE={base}", *options]
    subprocess.run([*command, "--target", target, "--tag", tag(target), "."], cwd=ROOT, check=True)

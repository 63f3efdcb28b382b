# --target selects one of four images: gateway, worker (no torch), worker-cpu and worker-cuda.
# Build them from the repository's root. docs/deploy.md describes the arguments and the two optional secrets.

# Any Debian or Ubuntu image will do that has Python 3.11 or later, with venv and Python's headers.
ARG BASE_IMAGE=python:3.12-slim

# The dependencies have layers of their own, so that only a change to these lists installs them again.
FROM ${BASE_IMAGE} AS requirements
COPY pyproject.toml /
COPY constraints.txt /requirements/
RUN python3 -c "import tomllib; project = tomllib.load(open('/pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], sep='\n', file=open('/requirements/server.txt', 'w')); \
print(*project['optional-dependencies']['torch'], sep='\n', file=open('/requirements/torch.txt', 'w'))"

FROM ${BASE_IMAGE} AS packages
ENV PATH=/opt/omnibus/bin:$PATH PIP_NO_CACHE_DIR=1
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 omnibus && cd /home/omnibus \
    && mkdir -p .cache/huggingface .cache/omnibus .triton gpus && chown -R omnibus: .
# Python's own images have no bytecode, and the user could not save any, so every start would compile it.
RUN python3 -m venv /opt/omnibus \
    && python -c "import compileall, sysconfig; compileall.compile_dir(sysconfig.get_path('stdlib'), quiet=2)"
COPY --from=requirements /requirements /requirements
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf --mount=type=secret,id=ca.pem \
    pip install -c /requirements/constraints.txt -r /requirements/server.txt

FROM packages AS source
COPY . /src
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf --mount=type=secret,id=ca.pem \
    pip install --no-deps --no-warn-script-location --root /installed /src

FROM packages AS runtime
WORKDIR /home/omnibus
ENTRYPOINT ["omnibus"]

FROM runtime AS worker-runtime
ENV OMNIBUS_HEALTH_FILE=/tmp/omnibus-health
# The first start downloads the model.
HEALTHCHECK --interval=10s --start-period=30m CMD ["sh", "-c", "find $OMNIBUS_HEALTH_FILE -newermt '15 seconds ago' | grep -q ."]

FROM worker-runtime AS worker
COPY --from=source /installed/opt/omnibus /opt/omnibus
USER 10001

FROM worker-runtime AS worker-cpu
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf --mount=type=secret,id=ca.pem \
    pip install -c /requirements/constraints.txt --no-deps --index-url "$TORCH_CPU_INDEX" torch \
    && pip install -c /requirements/constraints.txt -r /requirements/torch.txt
# A worker would otherwise stop at a GPU that this build of torch cannot use.
ENV CUDA_VISIBLE_DEVICES=-1
COPY --from=source /installed/opt/omnibus /opt/omnibus
USER 10001

FROM worker-runtime AS worker-cuda
# Triton compiles a launcher in C for each kernel. Python's headers come with the base image.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/* \
    && echo '#include <Python.h>' \
    | gcc -fsyntax-only -x c -I "$(python -c "import sysconfig; print(sysconfig.get_path('include'))")" -
# PyPI's torch brings CUDA's libraries with it, and NVIDIA's container toolkit supplies the driver.
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf --mount=type=secret,id=ca.pem \
    pip install -c /requirements/constraints.txt -r /requirements/torch.txt
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=source /installed/opt/omnibus /opt/omnibus
USER 10001

FROM runtime AS gateway
COPY --from=source /installed/opt/omnibus /opt/omnibus
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30m CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
CMD ["gateway", "--host", "0.0.0.0", "--port", "8000"]

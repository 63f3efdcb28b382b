# --target selects one of four images: gateway, worker (no torch), worker-cpu and worker-cuda.
# Build them from the repository's root.

FROM python:3.12-slim AS packages
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt PATH=/opt/omnibus/bin:$PATH
RUN python -m venv /opt/omnibus
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY shared /src/shared
COPY gateway /src/gateway
COPY services /src/services
COPY deploy /src/deploy
RUN pip install "/src"

FROM packages AS packages-cpu
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch
RUN pip install "/src[torch]"

# PyPI's torch brings CUDA's libraries with it, and NVIDIA's container toolkit supplies the driver.
FROM packages AS packages-cuda
RUN pip install "/src[torch]"

FROM python:3.12-slim AS runtime
ENV PATH=/opt/omnibus/bin:$PATH
RUN useradd --create-home --uid 10001 omnibus
USER 10001
WORKDIR /home/omnibus
# A new volume takes its owner from the folder that it is mounted on.
RUN mkdir -p .cache/huggingface .cache/omnibus .triton gpus
ENTRYPOINT ["omnibus"]

FROM runtime AS worker-runtime
ENV OMNIBUS_HEALTH_FILE=/tmp/omnibus-health
# The first start downloads the model.
HEALTHCHECK --interval=10s --start-period=30m CMD ["sh", "-c", "find $OMNIBUS_HEALTH_FILE -newermt '15 seconds ago' | grep -q ."]

FROM worker-runtime AS worker
COPY --from=packages /opt/omnibus /opt/omnibus

FROM worker-runtime AS worker-cpu
# A worker would otherwise stop at a GPU that this build of torch cannot use.
ENV CUDA_VISIBLE_DEVICES=-1
COPY --from=packages-cpu /opt/omnibus /opt/omnibus

FROM worker-runtime AS worker-cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Triton compiles a launcher in C for each kernel. Python's headers come with the base image.
USER root
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
USER 10001
RUN echo '#include <Python.h>' | gcc -fsyntax-only -x c $(python3-config --includes) -
COPY --from=packages-cuda /opt/omnibus /opt/omnibus

FROM runtime AS gateway
COPY --from=packages /opt/omnibus /opt/omnibus
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30m CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
CMD ["gateway", "--host", "0.0.0.0", "--port", "8000"]

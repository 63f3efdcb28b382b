# One image for the gateway and the workers. Build it from the repository's root.
FROM python:3.12-slim

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY shared /src/shared
COPY gateway /src/gateway
COPY services /src/services
COPY deploy /src/deploy
# "[torch]" for the workers that need it. PyPI's torch brings CUDA's libraries with it.
ARG EXTRAS=""
# Where another build of torch comes from, such as the much smaller one for CPUs.
ARG TORCH_INDEX=""
RUN [ -z "$TORCH_INDEX" ] || pip install --no-cache-dir --no-deps --constraint /src/constraints.txt --index-url "$TORCH_INDEX" torch
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src${EXTRAS}"

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home omnibus
USER omnibus
WORKDIR /home/omnibus
RUN mkdir -p .cache/huggingface

ENTRYPOINT ["omnibus"]

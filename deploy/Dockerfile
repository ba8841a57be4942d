# An image for hosts and controllers. From the root of the checkout:
#   docker build -f deploy/Dockerfile -t roost .
# BASE is any image of Debian 12, Ubuntu 24.04 or later that has python3 and pip. For GPUs, give
# one with PyTorch for CUDA or ROCm, which is then kept.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
USER root
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      g++ libibverbs-dev python3-dev python3-venv
COPY . /source
RUN python3 -m venv /builder \
 && /builder/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /source

FROM ${BASE}
USER root
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      ibverbs-providers libibverbs1 \
 && rm -rf /var/lib/apt/lists/*
ARG EXTRAS=train,kubernetes
# Into the base's own Python, where its PyTorch is.
RUN --mount=from=build,source=/wheels,target=/wheels \
    PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir "$(echo /wheels/*.whl)[${EXTRAS}]"
# AMD's GPUs open only to the groups video and render. Where a host has other numbers for those,
# Roost's error says which to add.
RUN groupadd --force --system render \
 && useradd --uid 10001 --user-group --groups video,render --create-home roost
# By number, so that Kubernetes can check runAsNonRoot. With a group here, it would have no others.
USER 10001
WORKDIR /home/roost
ENTRYPOINT []
CMD ["python3", "-m", "roost", "host"]

# The dependencies of a job on Kubernetes. `submit` ships easylaunch itself, so a new release needs no new image.
#   docker build -t IMAGE .                                  NVIDIA GPUs, with driver 580 or later on the nodes
#   docker build -t IMAGE --build-arg EXTRAS=cuda12,gcs .    with driver 525 or later
#   docker build -t IMAGE --build-arg EXTRAS=tpu,gcs .
# This file has never been built.
FROM python:3.12-slim
# NCCL loads these for InfiniBand and RoCE. Without them it falls back to TCP, with no error.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers librdmacm1 libnuma1 \
    && rm -rf /var/lib/apt/lists/*
ARG EXTRAS=cuda,gcs,s3,wandb
RUN --mount=target=/source pip install --no-cache-dir "/source[${EXTRAS}]"
# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /work

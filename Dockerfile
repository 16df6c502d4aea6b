# The dependencies of a job on Kubernetes. `submit` ships easylaunch itself, so a new release needs no new image.
#   docker build -t IMAGE .                          NVIDIA GPUs
#   docker build -t IMAGE --build-arg EXTRAS=tpu,gcs .
# This file has never been built.
FROM python:3.12-slim
ARG EXTRAS=cuda,gcs,s3,wandb
RUN --mount=target=/source pip install --no-cache-dir "/source[${EXTRAS}]"
# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /work

# From the repository's root:
#   docker build -f deploy/Dockerfile -t shardline .
#   docker build -f deploy/Dockerfile -t shardline:cuda12 --build-arg CUDA=12 .
#   docker build -f deploy/Dockerfile -t shardline:cpu --build-arg DEVICE=cpu .
ARG DEVICE=cuda

FROM docker.io/library/python:3.11-slim-bookworm AS base
ENV PATH=/opt/shardline/bin:$PATH

FROM base AS build
ARG DEVICE
# CUDA 13 needs driver 580 or later, and CUDA 12 driver 525.
ARG CUDA=13
ARG TORCH_INDEX=https://download.pytorch.org/whl
ENV PIP_NO_CACHE_DIR=1
RUN apt-get update && apt-get install --yes --no-install-recommends g++
RUN python -m venv /opt/shardline
WORKDIR /source
COPY constraints.txt .
# torch gets a layer of its own, which a change to the source leaves alone. Its default build brings CUDA, NCCL and Triton.
RUN case "$DEVICE-$CUDA" in \
        cpu-*) index="--extra-index-url $TORCH_INDEX/cpu" ;; \
        cuda-12) index="--extra-index-url $TORCH_INDEX/cu126" ;; \
        cuda-13) index="" ;; \
        *) echo "DEVICE must be cuda or cpu, and CUDA 12 or 13" >&2; exit 1 ;; \
    esac \
    && pip install --constraint constraints.txt $index torch
# Without that index, pip would silently take the default build.
RUN [ "$DEVICE" = cpu ] || python -c "import torch; assert torch.version.cuda.startswith('$CUDA.'), torch.__version__"
COPY . .
# Installing succeeds without the C++ kernels, and an image must not.
RUN if [ "$DEVICE" = cuda ]; then package='.[cuda]'; else package=.; fi \
    && pip install --constraint constraints.txt "$package" \
    && python -P -c "import torch; from shardline_shard.ops.cpu import CpuOps; CpuOps(torch.float32)"

FROM base AS cpu
# Health checks that were written for TGI's image call curl.
RUN apt-get update && apt-get install --yes --no-install-recommends curl && rm -rf /var/lib/apt/lists/*

FROM cpu AS cuda
# Triton compiles a small C launcher for each kernel at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# Stop with the cause if the GPU cannot be used, instead of serving on the CPU.
ENV DEVICE=cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where Google's device plugin mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
COPY --from=build /opt/shardline /opt/shardline
# The cache, the port and the user are those of TGI's image, so that its volumes and probes fit. Any user can run it.
RUN install --directory --mode 1777 /data
ENV HF_HOME=/data PORT=80
# A container is reached from outside, also when its command is `shardline serve`.
ENV SHARDLINE_DEFAULT_HOSTNAME=0.0.0.0
EXPOSE 80
ENTRYPOINT ["text-generation-launcher"]

# docker build -t nibble .                 for a GPU, and serves on the CPU where there is none
# docker build -t nibble --target cpu .    without CUDA, which builds much sooner
# docker run --gpus all -p 127.0.0.1:50051:50051 -v nibble-cache:/cache nibble --model ID
#
# The container runtime mounts the host's driver, which is all that the server needs of CUDA.
FROM debian:12-slim AS tools
WORKDIR /source
ENV LANG=C.UTF-8
# The tools have layers of their own, which a change to the sources leaves alone.
COPY cmake cmake
COPY scripts scripts
RUN scripts/setup server bundle

FROM tools AS build-cpu
COPY . .
ARG CMAKE_OPTIONS=
RUN scripts/bundle --no-cuda $CMAKE_OPTIONS --output /opt/nibble

FROM tools AS build-gpu
RUN scripts/setup nvcc
COPY . .
# Such as 90 or 80,89. Empty means every supported architecture, which takes several times as long.
ARG CUDA_ARCHITECTURES=
ARG CMAKE_OPTIONS=
RUN scripts/bundle ${CUDA_ARCHITECTURES:+--architectures $CUDA_ARCHITECTURES} $CMAKE_OPTIONS \
    --output /opt/nibble

FROM debian:12-slim AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /cache --create-home nibble
# An empty host means every address, of IPv6 too where there is any.
ENV PATH=/opt/nibble/bin:$PATH \
    HF_HOME=/cache \
    NIBBLE_GRPC_LISTEN=:50051 \
    NIBBLE_HTTP_LISTEN=:8000
USER 10001
VOLUME /cache
EXPOSE 50051 8000
# The first start downloads the model.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD ["/opt/nibble/deploy/health.sh"]
ENTRYPOINT ["nibble-server"]

FROM base AS cpu
COPY --from=build-cpu /opt/nibble /opt/nibble

FROM base AS gpu
COPY --from=build-gpu /opt/nibble /opt/nibble
# nvidia-container-toolkit reads the first two. GKE mounts the driver under /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib

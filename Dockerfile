# docker build -t nibble .
# docker run --gpus all -p 127.0.0.1:50051:50051 -v nibble-cache:/cache nibble --model ID
#
# nvidia-container-toolkit mounts the host's driver, which is all that the server needs of CUDA.
FROM debian:12-slim AS build
WORKDIR /source
# The tools have a layer of their own, which a change to the sources leaves alone.
COPY cmake cmake
COPY scripts scripts
RUN scripts/setup server nvcc bundle
COPY . .
# Such as 90 or 80,89. Empty means every supported architecture, which takes several times as long.
ARG CUDA_ARCHITECTURES=
RUN scripts/bundle ${CUDA_ARCHITECTURES:+--architectures $CUDA_ARCHITECTURES} --output /opt/nibble

FROM debian:12-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /cache --create-home nibble
COPY --from=build /opt/nibble /opt/nibble
ENV PATH=/opt/nibble/bin:$PATH \
    HF_HOME=/cache \
    NIBBLE_GRPC_LISTEN=0.0.0.0:50051 \
    NIBBLE_HTTP_LISTEN=0.0.0.0:8000 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
VOLUME /cache
EXPOSE 50051 8000
# The first start downloads the model.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD ["nibble", "health"]
ENTRYPOINT ["nibble-server"]

# From the repository's root:  docker build -f deploy/Dockerfile --target cpu -t caravan .
# The targets are cpu, cuda and router.

FROM nvidia/cuda:13.0.0-devel-ubuntu22.04 AS cuda-toolkit
FROM mambaorg/micromamba:2 AS micromamba

FROM python:3.11-slim-bookworm AS nccl
RUN pip install --no-cache-dir --no-deps --target /wheel nvidia-nccl-cu13==2.32.7

FROM debian:12-slim AS source
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY deploy/install-toolchain.sh /
RUN /install-toolchain.sh
WORKDIR /source
COPY . .

FROM source AS build-cpu
RUN tar --extract --file "$(./run package)" --directory /opt

# Only the toolkit and NCCL come from NVIDIA, so both targets link the same Debian libraries.
FROM source AS build-cuda
COPY --from=cuda-toolkit /usr/local/cuda-13.0 /usr/local/cuda
COPY --from=nccl /wheel/nvidia/nccl/include /usr/local/include
COPY --from=nccl /wheel/nvidia/nccl/lib/libnccl.so.2 /usr/local/cuda/lib64/
RUN tar --extract --file "$(./run package)" --directory /opt \
 && cp --dereference /usr/local/cuda/lib64/libcublasLt.so.13 /usr/local/cuda/lib64/libcudart.so.13 \
      /usr/local/cuda/lib64/libnccl.so.2 /opt/caravan/lib/caravan/

FROM debian:12-slim AS worker
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/* \
 && install --directory --owner=10001 --group=10001 /cache \
 && install --directory --owner=10001 --group=10001 --mode=700 /events
ENV HF_HOME=/cache PATH=/opt/caravan/bin:$PATH
USER 10001:10001
EXPOSE 50051 50052 9464
# It does not start without keys, client certificates or --trusted-network. The control port needs
# credentials of its own, and stays on the container's loopback unless --control-listen moves it.
ENTRYPOINT ["caravan", "serve", "--listen=0.0.0.0:50051", "--metrics-listen=0.0.0.0:9464"]

FROM python:3.11-slim-bookworm AS router
COPY deploy/requirements.txt /
RUN apt-get update \
 && apt-get install --yes --no-install-recommends nginx \
 && rm -rf /var/lib/apt/lists/* \
 && pip install --no-cache-dir --requirement /requirements.txt
COPY deploy/fleet/*.py deploy/fleet/nginx.conf /opt/router/deploy/fleet/
ENV PYTHONPATH=/opt/router
USER 10001:10001
EXPOSE 30000 29000
# It forwards each client's key, which the workers check.
ENTRYPOINT ["python", "-m", "deploy.fleet.router", "--host=0.0.0.0", "--prometheus-host=0.0.0.0"]

FROM worker AS cuda
COPY --from=build-cuda /opt/caravan /opt/caravan
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM worker AS cpu
COPY --from=build-cpu /opt/caravan /opt/caravan

# From the repository's root:
#   docker build -f serving/deploy/Dockerfile --target tpu -t jax-engine:0.1.0-tpu .
# The targets are tpu, cuda and cpu.

FROM python:3.13 AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM python:3.13-slim AS base
RUN useradd --uid 10001 --create-home engine && install -d -o engine /cache
ENV HF_HOME=/cache/huggingface \
    JAX_ENGINE_CACHE_DIR=/cache/compiled \
    PIP_NO_CACHE_DIR=1
EXPOSE 8000 50051
ENTRYPOINT ["jax-engine"]

# JAX_PLATFORMS makes a missing accelerator an error. JAX would otherwise fall back to the CPU.
FROM base AS tpu
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[serve,gcs,images,tpu]"
ENV JAX_PLATFORMS=tpu,cpu
USER 10001

FROM base AS cuda
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[serve,gcs,images,cuda]"
# GKE mounts the driver in /usr/local/nvidia.
ENV JAX_PLATFORMS=cuda,cpu \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    XLA_PYTHON_CLIENT_MEM_FRACTION=0.95
USER 10001

FROM base AS cpu
# The install would succeed without the tuned kernels, so this looks for them.
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[serve,gcs,images]" \
    && python -c "from jax_engine.pallas_kernels.cpu import library; assert library.instruction_sets()"
ENV JAX_PLATFORMS=cpu
USER 10001

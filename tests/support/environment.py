"""Settings that must be in place before JAX starts."""

import os


def use_virtual_cpus(count=4):
    """Runs on the CPU alone, and stops libtpu, if installed, from asking a metadata server."""
    os.environ.update(
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES=str(count),
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
        HF_HUB_DISABLE_TELEMETRY="1",
    )

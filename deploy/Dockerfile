# From the repository's root: docker build -f deploy/Dockerfile -t cohort:0.1.0 .
# torch's wheels bring CUDA with them. Nodes need a driver for CUDA 13.
FROM python:3.11-slim-bookworm

# Triton compiles with gcc, KubeRay's probes call wget, and NCCL needs ibverbs for InfiniBand.
# A model's code runs under bubblewrap.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap gcc g++ libc6-dev wget ibverbs-providers \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 cohort

COPY . /opt/cohort
RUN pip install --no-cache-dir --constraint /opt/cohort/deploy/constraints.txt "/opt/cohort[vllm-bitsandbytes,fla]"
# Without these, FlashInfer is off or compiles for minutes at each start.
# `vllm download-kernels` runs this too, but only starts on a machine with a GPU.
RUN PIP_NO_CACHE_DIR=1 python -m flashinfer download-kernels
# It still compiles the kernels that those lack, and expects a CUDA toolkit's layout here.
RUN ln -s /usr/local/lib/python3.11/site-packages/nvidia/cu13 /usr/local/cuda \
    && ln -s lib /usr/local/cuda/lib64 \
    && ln -s libcudart.so.13 /usr/local/cuda/lib/libcudart.so

USER 1000
WORKDIR /home/cohort
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    VLLM_NO_USAGE_STATS=1
CMD ["cohort", "--help"]

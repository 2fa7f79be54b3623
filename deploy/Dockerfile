# From the checkout's root: docker build -f deploy/Dockerfile --target gateway|cpu|cuda .
# Each image installs tasuki last, so that a change to the code downloads nothing again.

FROM python:3.11-slim-bookworm AS base
RUN useradd --uid 10001 --user-group --create-home --home-dir /cache tasuki
RUN python -m venv /opt/tasuki
ENV PATH=/opt/tasuki/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# Models and compiled kernels, which one volume can then keep.
ENV HF_HOME=/cache/huggingface NUMBA_CACHE_DIR=/cache/numba TRITON_CACHE_DIR=/cache/triton
WORKDIR /opt/source
COPY pyproject.toml constraints.txt deploy/requirements.py ./
RUN python requirements.py gateway otel > wanted.txt && pip install -c constraints.txt -r wanted.txt
ENTRYPOINT ["tasuki"]

FROM base AS gateway
COPY . ./
RUN pip install --no-deps .
USER 10001:10001
CMD ["gateway"]

FROM base AS cpu
# PyPI's torch would bring gigabytes of CUDA. The next step installs what this one depends on.
RUN pip install -c constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
RUN python requirements.py worker > wanted.txt && pip install -c constraints.txt -r wanted.txt
COPY . ./
RUN pip install --no-deps .
USER 10001:10001
CMD ["decode"]

# torch's wheels carry CUDA 13, and NVIDIA's container toolkit mounts the driver.
FROM base AS cuda
# Triton compiles its launchers as it runs. The providers are RDMA's drivers.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev ibverbs-providers \
    && rm -r /var/lib/apt/lists/*
RUN python requirements.py worker nixl > wanted.txt && pip install -c constraints.txt -r wanted.txt
# flash-attn 3 is built only for PyTorch's own index.
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cu130 flash-attn-3
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY . ./
RUN pip install --no-deps .
USER 10001:10001
CMD ["decode"]

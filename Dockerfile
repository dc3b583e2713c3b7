# docker build -t gpuconv . && docker run --gpus all gpuconv
FROM nvidia/cuda:13.0.1-base-ubuntu24.04 AS system
# The emulator needs g++, and torch.compile Python's headers. CUDA's compiler comes from PyPI, as outside Docker.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends cuda-sanitizer-13-0 g++ make python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 gpuconv \
    && install --directory --owner gpuconv /opt/gpuconv /opt/venv
USER gpuconv
WORKDIR /opt/gpuconv
ENV VENV=/opt/venv PATH=/opt/venv/bin:$PATH

# Only what the metadata needs, so that an edit to a kernel does not install PyTorch again.
FROM system AS environment
COPY --chown=gpuconv LICENSE Makefile pyproject.toml setup.py ./
COPY --chown=gpuconv gpuconv/__init__.py gpuconv/
RUN touch README.md && make setup

FROM system AS validation
COPY --from=environment --chown=gpuconv /opt/venv /opt/venv
COPY --chown=gpuconv . .
ARG TORCH_CUDA_ARCH_LIST="8.0+PTX 9.0"
ENV TORCH_CUDA_ARCH_LIST=$TORCH_CUDA_ARCH_LIST
RUN python setup.py --quiet build_ext --inplace
CMD ["make", "gpu"]

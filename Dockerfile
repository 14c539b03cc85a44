# docker build -t shoal .                              for GPUs; torch brings its own CUDA
# docker build -t shoal-cpu --build-arg DEVICE=cpu .
# BASE may be any Debian or Ubuntu image whose python3 is 3.11 or later, and has venv.
ARG BASE=python:3.12-slim

FROM ${BASE} AS wheel
COPY . /source
RUN python3 -m venv /builder && /builder/bin/pip wheel --no-deps --wheel-dir /wheel /source

FROM ${BASE}
ARG DEVICE=cuda
# FlashAttention 4, which a worker uses if it wins its trial. Set this to nothing to leave it out.
ARG ATTENTION=flash-attn-4[cu13]==4.0.0b43
# At run time, Shoal compiles its CPU kernels for the node's processor, and Triton a launcher.
# NIXL finds RDMA devices by ibverbs.
RUN case "$DEVICE" in \
      cpu) apt-get update && apt-get install --yes --no-install-recommends g++ && \
           rm -rf /var/lib/apt/lists/* ;; \
      cuda) apt-get update && apt-get install --yes --no-install-recommends \
              gcc libc6-dev ibverbs-providers librdmacm1 && rm -rf /var/lib/apt/lists/* && \
            python3 -c "import sysconfig; open(sysconfig.get_path('include') + '/Python.h')" ;; \
      *) echo "DEVICE must be cuda or cpu" >&2; exit 1 ;; \
    esac
COPY scripts/install-torch /opt/install-torch
RUN python3 -m venv /opt/shoal && \
    PIP_NO_CACHE_DIR=1 /opt/install-torch /opt/shoal/bin/python "$DEVICE"
COPY --from=wheel /wheel /opt/wheel
# KubeRay's own containers start login shells, which would drop any folder added to PATH.
RUN if [ "$DEVICE" = cpu ]; then ATTENTION=; fi && \
    /opt/shoal/bin/pip install --no-cache-dir "$(echo /opt/wheel/*.whl)[hybrid,media]" \
      ${ATTENTION:+"$ATTENTION"} && \
    ln -s /opt/shoal/bin/shoal /opt/shoal/bin/ray /usr/local/bin/ && \
    useradd --non-unique --uid 1000 --create-home shoal
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1
USER 1000
WORKDIR /home/shoal
CMD ["shoal", "--help"]

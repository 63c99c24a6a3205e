# docker build -t minidsv4 .
# docker build -t minidsv4:cpu --build-arg VARIANT=cpu .
ARG VARIANT=cuda

# The versions that have run on a GPU. flashinfer compiles with nvcc and g++, and Triton against Python's headers.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS cuda
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir torch==2.11.0 flashinfer-python==0.6.18.post1

FROM python:3.12-slim AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0

# hadolint ignore=DL3006
FROM ${VARIANT}
COPY pyproject.toml README.md LICENSE /src/
COPY minidsv4 /src/minidsv4
# The volumes are open to any user, so that `--user` works.
RUN /opt/venv/bin/pip install --no-cache-dir /src && rm -rf /src \
    && useradd --uid 10001 --home-dir /cache minidsv4 && install -d -m 1777 /weights /cache

# Triton, flashinfer and the CUDA driver all keep what they compile under HOME.
ENV PATH=/opt/venv/bin:$PATH HOME=/cache USER=minidsv4 HF_HOME=/weights MINIDSV4_HOST=0.0.0.0
USER 10001
WORKDIR /weights
VOLUME ["/weights", "/cache"]
EXPOSE 8000
# The first start may download hundreds of gigabytes. Until then /health answers 503, and this fails.
HEALTHCHECK --start-period=3h --timeout=10s CMD ["python3", "-c", \
    "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["minidsv4"]
CMD ["serve"]

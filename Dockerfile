# Two targets: `cpu`, the default, and `cuda`. docs/deployment.md says how to run them.

FROM python:3.11-slim-trixie AS python
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# The dependencies' layers see only this stage's output, so an edit to the source leaves them cached.
FROM python AS requirements
WORKDIR /src
COPY pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    >/src/requirements.txt

FROM python AS wheel
WORKDIR /src
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python AS base
RUN useradd --no-log-init --uid 10001 --user-group --create-home splitserve \
    && install --directory --owner splitserve --group splitserve --mode 700 /cache /keys
COPY --from=requirements /src/requirements.txt /src/requirements.txt
COPY constraints.txt /src/constraints.txt
ENV HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    HF_HUB_DISABLE_TELEMETRY=1 \
    SPLITSERVE_CACHE_DIR=/cache/splitserve \
    SPLITSERVE_RUNTIME_DIR=/tmp/splitserve \
    SPLITSERVE_HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=15m \
    CMD ["python", "-c", "import os, urllib.request as web; web.urlopen('http://127.0.0.1:%s/health' % os.getenv('SPLITSERVE_PORT', 8000))"]
ENTRYPOINT ["splitserve"]
CMD ["up"]

# torch's usual wheel brings the CUDA libraries, and Triton builds its launcher with a C compiler.
FROM base AS cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir --constraint /src/constraints.txt --requirement /src/requirements.txt
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install --no-cache-dir --no-deps /wheels/*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --constraint /src/constraints.txt --no-deps --index-url "$TORCH_INDEX" torch \
    && pip install --no-cache-dir --constraint /src/constraints.txt --requirement /src/requirements.txt
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install --no-cache-dir --no-deps /wheels/*.whl
USER 10001:10001

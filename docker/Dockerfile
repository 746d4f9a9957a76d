# The image of a job on GKE or Vertex AI. In the folder that has your code:
#
#   docker build -f TORUS/docker/Dockerfile --build-context torus=TORUS -t IMAGE .

FROM python:3.12-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends libxxhash-dev
RUN python -m venv /opt/venv
COPY --from=torus . /torus
RUN /opt/venv/bin/pip install --no-cache-dir "/torus[tpu,train]"
RUN PIP_NO_CACHE_DIR=1 /opt/venv/bin/torus install-vllm

FROM python:3.12-slim-bookworm
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /job
COPY . .
RUN if [ -f requirements.txt ]; then pip install --no-cache-dir -r requirements.txt; fi

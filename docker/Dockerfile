# The image of a job on GKE or Vertex AI. In the folder that has your code:
#
#   docker build -f TORUS/docker/Dockerfile --build-context torus=TORUS -t IMAGE .
#
# Add --build-arg VLLM=1 for an image that serves with vLLM.

FROM python:3.12-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends libxxhash-dev
RUN python -m venv /opt/venv
COPY --from=torus . /torus
RUN /opt/venv/bin/pip install --no-cache-dir "/torus[tpu,train]" "transformers[serving]"
ARG VLLM=0
RUN if [ "$VLLM" = 1 ]; then /opt/venv/bin/torus install-vllm; fi

FROM python:3.12-slim-bookworm
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /job
COPY . .
RUN if [ -f requirements.txt ]; then pip install --no-cache-dir -r requirements.txt; fi

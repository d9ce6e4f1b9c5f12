# Plait without an agent. From the repository's root: docker build -f deploy/Dockerfile -t plait .
FROM python:3.11-slim AS build
ARG EXTRAS=server,postgres,temporal,anthropic,local,documents
WORKDIR /plait
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv /opt/plait \
    && /opt/plait/bin/pip install --no-cache-dir --constraint constraints.txt ".[$EXTRAS]"

FROM python:3.11-slim
COPY --from=build /opt/plait /opt/plait
RUN useradd --create-home --uid 1000 plait
USER plait
ENV PATH=/opt/plait/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /app
ENTRYPOINT ["plait"]

# Prefect and MLflow on PostgreSQL: POSTGRES_PASSWORD=... docker compose --file deployments/compose.yaml up --detach
# Neither has a login, so both are published on loopback unless ADDRESS names another interface.
name: regraft

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: regraft
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:?choose a password for PostgreSQL}
      POSTGRES_DB: prefect
    configs:
      - {source: databases, target: /docker-entrypoint-initdb.d/databases.sql}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      # Over TCP, which opens only once the first start's scripts have run.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, regraft, --dbname, mlflow]
      interval: 3s
      retries: 20

  prefect:
    image: prefecthq/prefect:3.9.8-python3.11
    restart: unless-stopped
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      PGPASSWORD: *password
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://regraft@postgres:5432/prefect
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
    ports: ["${ADDRESS:-127.0.0.1}:4200:4200"]
    depends_on: &after-postgres
      postgres: {condition: service_healthy}

  mlflow:
    build:
      dockerfile_inline: |
        FROM python:3.11-slim-bookworm
        RUN pip install --no-cache-dir mlflow==3.18.2 'psycopg[binary]'
    restart: unless-stopped
    command: [mlflow, server, --host, 0.0.0.0, --port, "5000", --workers, "2", --artifacts-destination, /artifacts]
    environment:
      PGPASSWORD: *password
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://regraft@postgres:5432/mlflow
      MLFLOW_SERVER_ALLOWED_HOSTS: "localhost:*,127.0.0.1:*,mlflow:*,${ADDRESS:-127.0.0.1}:*,${MLFLOW_HOST_NAME:-mlflow}:*"
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: "http://${ADDRESS:-127.0.0.1}:5000,http://${MLFLOW_HOST_NAME:-mlflow}:5000"
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_DISABLE_TELEMETRY: "true"
    volumes: [artifacts:/artifacts]
    ports: ["${ADDRESS:-127.0.0.1}:5000:5000"]
    depends_on: *after-postgres

configs:
  databases:
    content: CREATE DATABASE mlflow;

volumes:
  postgres:
  artifacts:

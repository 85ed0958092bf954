# A nightly run on each kind of pool. README.md beside this file has the commands.
definitions:
  nightly: &nightly
    entrypoint: regraft.flows.retraining.retrain
    schedules:
      - cron: "0 2 * * *"
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
      grace_period_seconds: 3600  # A GPU node may have to boot and pull the image.
    parameters:
      # Put your config here. The worker resolves ${NAME}, so Prefect never sees a secret.
      config:
        name: support
        storage: ${REGRAFT_STORAGE}
        model:
          base: HuggingFaceTB/SmolLM2-135M
        data:
          train: {sql: "SELECT text, category FROM tickets", url: "${DATABASE_URL}"}
          prompt: "{text}\n"
          completion: "{category}"
      overrides: {}
  env: &env
    MLFLOW_TRACKING_URI: "{{ $MLFLOW_TRACKING_URI }}"
    REGRAFT_STORAGE: "{{ $REGRAFT_STORAGE }}"
    PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"  # A machine counts as gone after four missed heartbeats.

pull: []  # regraft is installed on the workers, so there is no code to fetch.

deployments:
  - <<: *nightly
    name: process
    work_pool:
      name: regraft-process
      job_variables:
        # Secrets and the GPUs come from the worker's own environment.
        env:
          <<: *env
          REGRAFT_HOME: "{{ $REGRAFT_HOME }}"

  - <<: *nightly
    name: docker
    work_pool:
      name: regraft-docker  # from docker-pool.json, which refers to the secrets
      job_variables:
        image: "{{ $REGRAFT_IMAGE }}"
        gpus: -1  # all
        shared_memory: 16g
        env: *env

  - <<: *nightly
    name: kubernetes
    work_pool:
      name: regraft-kubernetes  # from kubernetes-pool.json
      job_variables:
        image: "{{ $REGRAFT_IMAGE }}"
        gpus: 1
        memory: 64Gi
        shared_memory: 16Gi
        grace_seconds: 180
        secret: regraft  # Each key of this Kubernetes Secret becomes a variable.
        env: *env

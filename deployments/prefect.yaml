# Runs the flow every night on a process pool whose workers have regraft installed. See README.md beside this file.
deployments:
  - name: nightly
    entrypoint: regraft.flows.retraining.retrain
    parameters:
      configs: ["{{ $REGRAFT_CONFIG }}"]
    schedules:
      - cron: "0 2 * * *"
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    work_pool:
      name: regraft
      job_variables:
        env:
          # A worker starts each run in a temporary folder, so the default ./.regraft would not last.
          REGRAFT_HOME: "{{ $REGRAFT_HOME }}"

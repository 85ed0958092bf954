"""`regraft doctor`: whether this machine is fit to train. Only `services` needs a network, MLflow or Prefect."""

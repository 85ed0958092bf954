"""Training on DeepSpeed. It needs neither Prefect nor MLflow."""

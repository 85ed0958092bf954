"""MLflow's model registry: its versions, who the champion is, and how that changes."""

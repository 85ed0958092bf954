"""What people read about a run: report.html, and its copy and the scores in MLflow."""

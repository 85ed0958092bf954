"""What a model is trained to do. Each objective has a folder here, and nothing outside asks which one it has."""

"""Takes a model to an inference server."""

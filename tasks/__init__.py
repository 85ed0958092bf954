"""Prefect tasks: thin wrappers that give the library's functions a name, retries and a place in the UI."""

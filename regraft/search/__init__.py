"""`regraft tune` and `regraft sweep`, and their trials."""

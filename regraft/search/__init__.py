"""What `regraft tune` and `regraft sweep` share: how trials are named, run and recorded."""

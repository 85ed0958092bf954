"""`regraft doctor`: whether this machine is fit to train."""

"""The forward pass, for training and evaluation: the plain path, and the fast path on packed rows."""

"""The fast path, for training and evaluation: rows laid end to end, each shared prefix computed once."""

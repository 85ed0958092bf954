"""`regraft sweep`: the settings that give the best model on a validation split."""

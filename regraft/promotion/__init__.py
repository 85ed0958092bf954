"""Puts the gate, the runs and the registry together: who the champion is, and how that changes."""

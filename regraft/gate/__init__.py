"""Decides from two models' outcomes whether one is measurably better. It touches no registry."""

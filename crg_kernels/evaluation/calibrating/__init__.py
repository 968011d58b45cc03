"""Fitting and checking the grounding score on labelled photos."""

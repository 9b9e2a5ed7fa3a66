"""Stems and mixtures: real, simulated and augmented."""

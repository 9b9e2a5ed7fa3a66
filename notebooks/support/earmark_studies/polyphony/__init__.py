"""Datasets, training and analysis of the counting study."""

"""Datasets, training and analysis of the bird study."""

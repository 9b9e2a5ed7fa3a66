"""Training and scoring the methods of Kumar et al."""

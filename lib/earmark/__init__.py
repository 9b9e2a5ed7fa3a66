"""Models, losses, readers and scores for the earmark notebooks.

The public functions are in `earmark.birds`, `earmark.polyphony`, `earmark.losses` and `earmark.datasets`.
"""

__version__ = "0.3.0"

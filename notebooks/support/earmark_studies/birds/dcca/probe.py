"""The linear probe: how well a logistic regression on frozen features detects calls. It needs no threshold."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from earmark_studies.birds.data.cage_simulator import find_flap_frames
from earmark_studies.birds.dcca.blocks import Block, Fold, View, concatenate_blocks

MAX_PROBE_BLOCKS = 10  # 20 minutes at most
RIDGE = 1e-4


def compute_probe_scores(view: View, fold: Fold, parts: Sequence[str] = ("validation",)) -> dict[str, float]:
    """Fit the probe to a view of the training blocks, and return its average precision on each of `parts`."""
    probe = make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cholesky"))
    features, vocal = _load_frames(view, fold.train)
    probe.fit(features.astype(float), vocal)
    scores = {}
    for part in parts:
        features, vocal = _load_frames(view, getattr(fold, part))
        scores[part] = float(average_precision_score(vocal, probe.decision_function(features)))
    return scores


def _load_frames(view: View, blocks: list[Block]) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(frame_count, dimension_count)` features and the labels of the most vocal blocks."""
    most_vocal = sorted(blocks, key=lambda block: -int(block.vocal.sum()))[:MAX_PROBE_BLOCKS]
    features = torch.cat([view(block) for block in most_vocal], dim=-1)
    return features.T.numpy(), concatenate_blocks(most_vocal, "vocal").numpy()


def classify_frames(blocks: list[Block], vocal_fraction: float) -> dict[str, Tensor]:
    """Return masks of the frames with only a call, only a wing flap, and neither, in one-minute simulated blocks."""
    is_call = concatenate_blocks(blocks, "vocal")
    is_flap = torch.cat([find_flap_frames(block.recording, 60, vocal_fraction) for block in blocks])
    return {"call": is_call & ~is_flap, "wing_flap": is_flap & ~is_call, "background": ~is_call & ~is_flap}


def describe_components(h1: Tensor, h2: Tensor, frame_masks: Mapping[str, Tensor]) -> pd.DataFrame:
    """Fit linear CCA to two `(frames, dimensions)` embeddings, and describe each component of the first.

    A row gives its `correlation`, and for each mask its root mean square in those frames; over all frames that is 1.
    """
    whitened1 = _whiten(h1)
    whitened2 = _whiten(h2)
    cross_covariance = whitened1.T @ whitened2 / (len(h1) - 1)
    directions, correlations, _ = torch.linalg.svd(cross_covariance, full_matrices=False)
    power = (whitened1 @ directions).square()
    responses = {name: power[mask].mean(dim=0).sqrt().numpy() for name, mask in frame_masks.items()}
    return pd.DataFrame(
        {"component": np.arange(len(correlations)) + 1, "correlation": correlations.numpy(), **responses}
    )


def _whiten(h: Tensor) -> Tensor:
    centred = h.double() - h.double().mean(dim=0)
    factor = torch.linalg.cholesky(centred.T.cov() + RIDGE * torch.eye(h.shape[1]))
    return torch.linalg.solve_triangular(factor, centred.T, upper=False).T


def flatten_frames(embeddings: Tensor) -> Tensor:
    """Reshape ``(batch_size, dimension_count, frame_count)`` for `cca_loss`: each frame is a sample."""
    return embeddings.transpose(1, 2).flatten(0, 1)

"""Bounding boxes estimated from stems (Secs. 5.4.1 and 5.4.2).

A box is `left, bottom, right, top`, each a fraction of the spectrogram's width or height.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from earmark.polyphony.features import DURATION_S, SAMPLE_RATE, compute_log_mel
from earmark_studies.polyphony.data.mixing import Mixture

IMAGE_SIZE = 640
BLUR_SIZE = 7
GREY_THRESHOLD = 127
# Slaney's mel scale is linear up to 1 kHz, which is 15 mel; above that, 27 mel are a factor of 6.4.
LOG_STEP = np.log(6.4) / 27
NYQUIST_MEL = 15 + np.log(SAMPLE_RATE / 2 / 1000) / LOG_STEP


@dataclass(frozen=True)
class BoxSteps:
    """Every stage of the estimation. Images have their lowest band in row 0."""

    image: np.ndarray
    blurred: np.ndarray
    binary: np.ndarray
    candidates: np.ndarray
    boxes: np.ndarray


@dataclass(frozen=True)
class LabelledBoxes:
    """`(box_count, 4)` boxes and the class of each."""

    labels: list[str]
    boxes: np.ndarray

    def span_all_frequencies(self) -> Self:
        """Keep only the times, as YoloT does."""
        boxes = self.boxes.copy()
        boxes[:, 1] = 0
        boxes[:, 3] = 1
        return replace(self, boxes=boxes)

    def build_table(self) -> pd.DataFrame:
        """Convert the boxes to seconds and hertz."""
        left, bottom, right, top = self.boxes.T
        return pd.DataFrame(
            {
                "label": self.labels,
                "onset_s": left * DURATION_S,
                "offset_s": right * DURATION_S,
                "low_hz": convert_height_to_hz(bottom),
                "high_hz": convert_height_to_hz(top),
            }
        )


def estimate_boxes(stem: np.ndarray) -> BoxSteps:
    """Estimate the boxes of one stem's audio. Silence has none."""
    import cv2

    grey = (255 * compute_log_mel(stem)).round().byte().numpy()
    image = cv2.resize(np.ascontiguousarray(grey), (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_CUBIC)
    blurred = cv2.GaussianBlur(image, (BLUR_SIZE, BLUR_SIZE), 0)
    _, binary = cv2.threshold(blurred, GREY_THRESHOLD, 255, cv2.THRESH_BINARY)
    contours, _ = cv2.findContours(binary, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    rectangles = np.reshape([cv2.boundingRect(contour) for contour in contours], (-1, 4))
    corners, sizes = np.hsplit(rectangles, 2)
    candidates = np.hstack([corners, corners + sizes]) / IMAGE_SIZE
    areas = sizes.prod(axis=1)
    reaches_mean_area = areas * len(areas) >= areas.sum()
    return BoxSteps(image, blurred, binary, candidates, candidates[reaches_mean_area])


def estimate_mixture_boxes(mixture: Mixture) -> LabelledBoxes:
    """Estimate the boxes of all of a mixture's stems."""
    stem_boxes = [estimate_boxes(track).boxes for track in mixture.render_tracks()]
    labels = [label for label, boxes in zip(mixture.labels, stem_boxes, strict=True) for _ in boxes]
    return LabelledBoxes(labels, np.vstack(stem_boxes))


def convert_height_to_hz(height: np.ndarray) -> np.ndarray:
    """Convert a fraction of a mel spectrogram's height to hertz."""
    mels = height * NYQUIST_MEL
    return np.where(mels < 15, 200 / 3 * mels, 1000 * np.exp(LOG_STEP * (mels - 15)))


def convert_hz_to_height(hz: np.ndarray) -> np.ndarray:
    """Invert `convert_height_to_hz`."""
    mels = np.minimum(hz, 1000) * 3 / 200 + np.log(np.maximum(hz, 1000) / 1000) / LOG_STEP
    return mels / NYQUIST_MEL

"""Sounds as boxes (Sec. 5.4): estimating them from stems, and detecting them with libreyolo's YOLOv7.

A box is `left, bottom, right, top`, each a fraction of the mel spectrogram's width or height.
"""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any, Self

import librosa
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from earmark import datasets
from earmark.polyphony.features import DURATION_S, SAMPLE_RATE, compute_log_mel
from earmark_studies.polyphony.data.mixing import Mixture
from earmark_studies.polyphony.networks.inputs import Spectrograms
from earmark_studies.polyphony.networks.torch_files import find_mismatched_key, read_state_dict

COCO_FILE = "LibreYOLO7b.pt"
FULL_IMAGE_SIZE = 640
BLUR_SIZE = 7
GREY_THRESHOLD = 127
MINIMUM_BOX_SCORE = 0.001
INFERENCE_BATCH_SIZE = 8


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
        nyquist_mel = librosa.hz_to_mel(SAMPLE_RATE / 2)
        return pd.DataFrame(
            {
                "label": self.labels,
                "onset_s": left * DURATION_S,
                "offset_s": right * DURATION_S,
                "low_hz": librosa.mel_to_hz(bottom * nyquist_mel),
                "high_hz": librosa.mel_to_hz(top * nyquist_mel),
            }
        )


def estimate_boxes(stem: np.ndarray) -> BoxSteps:
    """Estimate the boxes of one stem's audio. Silence has none."""
    import cv2

    grey = (255 * compute_log_mel(stem)).round().byte().numpy()
    image = cv2.resize(np.ascontiguousarray(grey), (FULL_IMAGE_SIZE, FULL_IMAGE_SIZE), interpolation=cv2.INTER_CUBIC)
    blurred = cv2.GaussianBlur(image, (BLUR_SIZE, BLUR_SIZE), 0)
    _, binary = cv2.threshold(blurred, GREY_THRESHOLD, 255, cv2.THRESH_BINARY)
    contours, _ = cv2.findContours(binary, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    rectangles = np.reshape([cv2.boundingRect(contour) for contour in contours], (-1, 4))
    corners, sizes = np.hsplit(rectangles, 2)
    candidates = np.hstack([corners, corners + sizes]) / FULL_IMAGE_SIZE
    areas = sizes.prod(axis=1)
    reaches_mean_area = areas * len(areas) >= areas.sum()
    return BoxSteps(image, blurred, binary, candidates, candidates[reaches_mean_area])


def estimate_mixture_boxes(mixture: Mixture) -> LabelledBoxes:
    """Estimate the boxes of all of a mixture's stems."""
    stem_boxes = [estimate_boxes(track).boxes for track in mixture.render_tracks()]
    labels = [label for label, boxes in zip(mixture.labels, stem_boxes, strict=True) for _ in boxes]
    return LabelledBoxes(labels, np.vstack(stem_boxes))


class Yolo(nn.Module):
    """A detector of `classes`, with `width` times YOLOv7's channels, on images of `(height, width)` pixels."""

    def __init__(self, classes: Sequence[str], *, width: float, image_size: tuple[int, int]) -> None:
        super().__init__()
        self.classes = list(classes)
        self.image_size = image_size
        self.network = _build_network(len(classes), width, image_size)

    def set_batch_norm_momentum(self, step_count: int) -> None:
        """Let the running statistics converge in `step_count` steps; YOLO's own momentum needs hundreds."""
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = min(max(layer.momentum or 0, 20 / step_count), 1)

    def load_coco_weights(self, weights: str) -> None:
        """Load all but the class outputs from COCO weights: a file's path, or "download"."""
        path = _download_coco_weights() if weights == "download" else Path(weights).expanduser()
        saved = {"layers." + key.removeprefix("layers."): value for key, value in read_state_dict(path).items()}
        state = self.network.state_dict()
        shared_keys = [key for key in state if ".head_conv." not in key and ".implicit_m." not in key]
        if key := find_mismatched_key(saved, state, shared_keys):
            raise ValueError(f"{path} does not fit this network, first at {key}. COCO weights need the paper budget")
        self.network.load_state_dict(state | {key: saved[key] for key in shared_keys})

    def forward(self, spectrograms: Tensor) -> list[Tensor]:
        """Map `(batch_size, band_count, frame_count)` to the three heads' raw maps.

        These are returned on the CPU: on a GPU, the loss and the suppression synchronize for every box.
        """
        images = nn.functional.interpolate(spectrograms[:, None], self.image_size, mode="bicubic")
        images = images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, self.training and _supports_bfloat16(images.device)):
            maps = self.network(images)
        return [head.float().contiguous().cpu() for head in maps]

    def compute_loss(self, spectrograms: Tensor, targets: Sequence[LabelledBoxes]) -> Tensor:
        """Compute libreyolo's loss against each item's boxes."""
        padded_targets = nn.utils.rnn.pad_sequence(list(map(self._encode_target, targets)), batch_first=True)
        return self.network.compute_loss(self(spectrograms), padded_targets)["total_loss"]

    def detect_boxes(self, spectrograms: Spectrograms | Tensor) -> pd.DataFrame:
        """Return the boxes left after suppression: `label`, seconds, hertz, `item` and `score`."""
        from libreyolo.postprocess.yolo7 import postprocess

        tables = []
        for item, maps in enumerate(self._iterate_item_maps(spectrograms)):
            kept = postprocess(maps, self.network.anchors, self.network.strides, len(self.classes), MINIMUM_BOX_SCORE)
            boxes = np.reshape(kept["boxes"], (-1, 4)) / np.tile(self.image_size[::-1], 2)
            labels = [self.classes[int(index)] for index in kept["classes"]]
            table = LabelledBoxes(labels, boxes.clip(0, 1)).build_table()
            tables.append(table.assign(item=item, score=np.asarray(kept["scores"], float)))
        return pd.concat(tables, ignore_index=True)

    def predict_scores(self, spectrograms: Spectrograms | Tensor) -> np.ndarray:
        """Return each class's maximum score over all anchors, before suppression: `(item_count, class_count)`."""
        from libreyolo.postprocess.yolo7 import decode_export

        anchors = list(torch.tensor(self.network.anchors).unflatten(1, (-1, 2)))
        maxima = []
        for maps in self._iterate_item_maps(spectrograms):
            decoded = decode_export(maps, anchors, self.network.strides, len(self.classes))
            maxima.append(decoded[:, 4:].amax(dim=2))  # the first four rows are the box
        return torch.cat(maxima).double().numpy()

    def predict_suppressed_scores(self, spectrograms: Spectrograms | Tensor) -> np.ndarray:
        """Return the score of each class's best box after suppression, or 0 if it has none."""
        maxima = self.detect_boxes(spectrograms).groupby(["item", "label"]).score.max().unstack()
        return maxima.reindex(index=range(len(spectrograms)), columns=self.classes).fillna(0).to_numpy(float)

    @torch.no_grad()
    def _iterate_item_maps(self, spectrograms: Spectrograms | Tensor) -> Iterator[list[Tensor]]:
        """Yield each item's maps as a batch of one, which libreyolo's decoder requires."""
        for indices in torch.arange(len(spectrograms)).split(INFERENCE_BATCH_SIZE):
            for maps in zip(*self(spectrograms[indices]), strict=True):
                yield [head[None] for head in maps]

    def _encode_target(self, target: LabelledBoxes) -> Tensor:
        """Return rows of class index, centre and size, in pixels."""
        low_corners = target.boxes[:, :2] * self.image_size[::-1]
        high_corners = target.boxes[:, 2:] * self.image_size[::-1]
        class_indices = [self.classes.index(label) for label in target.labels]
        rows = np.column_stack([class_indices, (low_corners + high_corners) / 2, high_corners - low_corners])
        return torch.from_numpy(rows).float()


def _build_network(class_count: int, width: float, image_size: tuple[int, int]) -> Any:
    """Build YOLOv7 from libreyolo's configuration, with its channels and anchors scaled."""
    import yaml
    from libreyolo.models.yolo7.net import YOLOv7Model

    config = yaml.safe_load(resources.files("libreyolo.models.yolo7").joinpath("v7.yaml").read_text())
    for layer in config["model"]["backbone"] + config["model"]["head"]:
        (block,) = layer.values()
        arguments = (block or {}).get("args", {})
        if "out_channels" in arguments:
            arguments["out_channels"] = max(8, round(width * arguments["out_channels"]))
    anchor_scale = np.tile(image_size[::-1], 3) / FULL_IMAGE_SIZE  # anchors are three (width, height) pairs in pixels
    config["anchor"]["anchor"] = (config["anchor"]["anchor"] * anchor_scale).tolist()
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "v7.yaml")
        config_path.write_text(yaml.safe_dump(config))
        network = YOLOv7Model(class_count, config_path)
    network.initialize_biases()
    return network


def _download_coco_weights() -> Path:
    from libreyolo.utils.download import download_weights

    path = datasets.get_data_directory() / "coco" / COCO_FILE
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        download_weights(str(path), "b")
    except (OSError, RuntimeError, ValueError) as error:
        raise datasets.DataUnavailableError(
            f"{COCO_FILE} could not be fetched from huggingface.co/LibreYOLO/LibreYOLO7b ({type(error).__name__}); "
            "download it and give its path as coco_weights"
        ) from error
    return path


def _supports_bfloat16(device: torch.device) -> bool:
    """Return whether the device computes in bfloat16 natively; emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()  # PyTorch 2.10 lacks the public get_capabilities

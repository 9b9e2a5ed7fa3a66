"""Blocks of audio with their features and labels, and folds of blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from earmark.birds.events import rasterize_events
from earmark.birds.features import CLIP_FRAMES, FRAME_S, compute_spectrogram
from earmark.birds.recordings import Recording
from earmark.io.disk_array import DiskArray, write_disk_array
from earmark_studies.spec_augment import apply_spec_augment

SPLITS = ("time", "random", "copied")
COPY_COUNT = 25
MIN_TRAINING_S = 2
MAX_DEVICE_BYTES = 2 * 2**30  # of features that one training keeps in GPU memory

# From the microphone's and the accelerometers' samples to their two views, each with frames on its last axis.
type Features = Callable[[np.ndarray, np.ndarray], tuple[Tensor, Tensor]]


def compute_paper_features(
    mic: np.ndarray, accelerometers: np.ndarray, max_hz: float | None = None
) -> tuple[Tensor, Tensor]:
    """Return `(257, frames)` spectrograms of the microphone and of the accelerometers' mean (empty without any)."""
    mic_spectrogram = compute_spectrogram(mic, max_hz)
    if not len(accelerometers):
        return mic_spectrogram, mic_spectrogram[:0]
    return mic_spectrogram, compute_spectrogram(accelerometers.mean(axis=0), max_hz)


@dataclass(frozen=True)
class Block:
    """A span of one recording: which frames are vocal, and both views, which are read from disk on demand."""

    recording: str
    start_s: float
    vocal: Tensor
    views: tuple[DiskArray, ...]  # frames first

    @classmethod
    def from_recording(cls, recording: Recording, features: Features = compute_paper_features) -> Self:
        """Compute the block of a whole recording, without the feature cache."""
        views = features(recording.mic, recording.accelerometers)
        vocal = torch.from_numpy(rasterize_events(recording.events, views[0].shape[-1]))
        return cls(recording.name, 0, vocal, tuple(write_disk_array([view.movedim(-1, 0).numpy()]) for view in views))

    @property
    def mic(self) -> Tensor:
        return torch.from_numpy(self.views[0][:]).movedim(0, -1)

    @property
    def acc(self) -> Tensor:
        return torch.from_numpy(self.views[1][:]).movedim(0, -1)

    def slice_frames(self, start: int, frame_count: int) -> Self:
        """Return at most `frame_count` frames, from index `start`."""
        frame_slice = slice(start, start + frame_count)
        start_s = self.start_s + start * 4 / CLIP_FRAMES
        views = tuple(view.slice_rows(frame_slice) for view in self.views)
        return replace(self, start_s=start_s, vocal=self.vocal[frame_slice], views=views)

    def split_clips(self) -> list[Self]:
        """Return the block as 4 s clips; the last may be shorter."""
        return [self.slice_frames(start, CLIP_FRAMES) for start in range(0, len(self.vocal), CLIP_FRAMES)]


type View = Callable[[Block], Tensor]  # a detector's input for a block, with frames on the last axis


@dataclass(frozen=True)
class Fold:
    """One split of the audio. The labels of `unlabelled` blocks are complete only in the simulator."""

    train: list[Block]
    validation: list[Block]
    test: list[Block]
    unlabelled: list[Block]

    def get_durations(self) -> dict[str, int]:
        """Return the duration of each part, in seconds."""
        return {part: round(count_frames(blocks) * FRAME_S) for part, blocks in vars(self).items()}

    def list_resources(self) -> list[str]:
        """Return the keys of `methods.REQUIREMENTS` that this fold satisfies."""
        resources = {"accelerometer": len(self.train[0].acc), "unlabelled": list_full_clips(self.unlabelled)}
        return [name for name, resource in resources.items() if resource]


class PairedClips:
    """Both views of equally long clips. They stay in GPU memory if they fit, and are otherwise read from disk."""

    def __init__(self, clips: Sequence[Block], device: torch.device) -> None:
        self.clips = clips
        self.vocal = torch.stack([clip.vocal for clip in clips])
        self.device = device
        self.device_views: list[Tensor] = []
        if device.type != "cpu" and len(clips) * 2 * clips[0].mic.nbytes <= MAX_DEVICE_BYTES:
            self.device_views = self.read_views(torch.arange(len(clips)))

    def __len__(self) -> int:
        return len(self.clips)

    def load_views(self, indices: Tensor, is_masked: Tensor) -> list[Tensor]:
        """Return `read_views(indices)`, with SpecAugment applied to the clips for which `is_masked` is true."""
        views = self.read_views(indices)
        masked_rows = is_masked.nonzero()[:, 0].to(self.device, non_blocking=True)
        for view in views:  # separate masks, as a shared mask would itself be a correlation to learn
            view[masked_rows] = apply_spec_augment(view[masked_rows], probability=1)
        return views

    def read_views(self, indices: Tensor) -> list[Tensor]:
        """Return copies of the indexed clips' two views, each `(clip_count, bands, frames)` on the device."""
        if self.device_views:
            device_indices = indices.to(self.device, non_blocking=True)
            return [view[device_indices] for view in self.device_views]
        clips = [self.clips[index] for index in indices.tolist()]
        return [torch.stack([getattr(clip, view) for clip in clips]).to(self.device) for view in ("mic", "acc")]


def count_frames(blocks: Sequence[Block]) -> int:
    """Return the total number of frames."""
    return sum(len(block.vocal) for block in blocks)


def truncate_training_blocks(fold: Fold, percent: int) -> Fold:
    """Keep `percent` of each training block: the first span whose vocal fraction is nearest to the block's.

    Calls come in bouts, so a block's start may have none.
    """

    def truncate_block(block: Block) -> Block:
        frame_count = len(block.vocal) * percent // 100
        sums = np.r_[0, block.vocal.numpy().cumsum()]
        vocal_counts = sums[frame_count:] - sums[: len(sums) - frame_count]
        return block.slice_frames(int(np.abs(vocal_counts - sums[-1] * percent / 100).argmin()), frame_count)

    return replace(fold, train=list(map(truncate_block, fold.train)))


def split_randomly(folds: list[Fold], *, copy: bool, seed: int) -> list[Fold]:
    """Shuffle the labelled clips into two halves, one for each fold to test. This exists only to measure leakage.

    With `copy`, the most vocal tenth of the clips is first copied 25 times, so that both halves hold copies.
    """
    clips = [clip for block in folds[0].train + folds[0].test for clip in block.split_clips()]
    if copy:
        most_vocal = sorted(clips, key=lambda clip: -int(clip.vocal.sum()))[: len(clips) // 10]
        clips += most_vocal * (COPY_COUNT - 1)
    order = np.random.default_rng(seed).permutation(len(clips))
    halves = [[clips[index] for index in indices] for indices in np.array_split(order, 2)]
    return [replace(fold, train=halves[index], test=halves[1 - index]) for index, fold in enumerate(folds)]


def list_full_clips(blocks: list[Block]) -> list[Block]:
    """Return the blocks' clips that last a full 4 s."""
    return [clip for block in blocks for clip in block.split_clips() if len(clip.vocal) == CLIP_FRAMES]


def concatenate_blocks(blocks: list[Block], attribute: str) -> Tensor:
    """Concatenate the blocks' "mic", "acc" or "vocal" along the frame axis."""
    return torch.cat([getattr(block, attribute) for block in blocks], dim=-1)


def check_labels(fold: Fold) -> Fold:
    """Return the fold. Raise ValueError for labels on which no detector can be trained, selected or scored."""
    for part, blocks in {"training": fold.train, "validation": fold.validation, "test": fold.test}.items():
        if not any(block.vocal.any() for block in blocks):
            names = list(dict.fromkeys(block.recording for block in blocks))
            raise ValueError(
                f"The {count_frames(blocks) * FRAME_S:.0f} s of {part} audio have no vocal frame in their labels: "
                f"{', '.join(names[:5])}{', ...' if len(names) > 5 else ''}"
            )
    if (frame_count := count_frames(fold.train)) < MIN_TRAINING_S / FRAME_S:
        raise ValueError(f"{frame_count} frames are too few to train on: it takes {MIN_TRAINING_S} s of labelled audio")
    return fold

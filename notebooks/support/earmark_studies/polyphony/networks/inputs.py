"""What the paper's classifiers take as input: spectrograms, or the embeddings of a frozen network."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import joblib
import numpy as np
import soxr
import torch
from torch import Tensor, nn
from tqdm import trange

from earmark.io.files import get_cache_directory
from earmark.polyphony.features import BAND_COUNT, HOP, SAMPLE_RATE, SAMPLES, compute_log_mel
from earmark_studies.polyphony.data.mixing import Mixture, render_mixtures

BATCH_SIZE = 16
CPU_CACHE_BYTES = 2**28
GPU_CACHE_FRACTION = 0.1


@dataclass(frozen=True)
class Spectrograms:
    """Log-mel spectrograms of `mixtures`, indexed like a tensor.

    They are computed once if they fit in the cache, and otherwise for each batch.
    """

    mixtures: Sequence[Mixture]
    device: torch.device

    def __len__(self) -> int:
        return len(self.mixtures)

    def __getitem__(self, indices: Tensor) -> Tensor:
        if self._cache is None:
            return self.compute_batch(indices)
        return self._cache[indices.to(self.device, non_blocking=True)]

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(item_count, band_count, frame_count)`."""
        return len(self), BAND_COUNT, 1 + SAMPLES // HOP

    def compute_batch(self, indices: Tensor) -> Tensor:
        """Compute the spectrograms at `indices`, without the cache."""
        audio = render_mixtures([self.mixtures[index] for index in indices.tolist()])
        return compute_log_mel(torch.from_numpy(audio).to(self.device))

    @cached_property
    def _cache(self) -> Tensor | None:
        byte_limit: float = CPU_CACHE_BYTES
        if self.device.type == "cuda":
            byte_limit = GPU_CACHE_FRACTION * torch.cuda.get_device_properties(self.device).total_memory
        if np.prod(self.shape) * torch.float32.itemsize > byte_limit:
            return None
        cache = torch.empty(self.shape, device=self.device)
        for indices, rows in zip(torch.arange(len(self)).split(BATCH_SIZE), cache.split(BATCH_SIZE), strict=True):
            rows.copy_(self.compute_batch(indices))
        return cache


@dataclass(frozen=True)
class Embedder:
    """A frozen network on audio at `sample_rate`. Embeddings are cached on disk by `checksum` and audio."""

    network: nn.Module
    sample_rate: int
    checksum: str  # SHA-256 of the weights file

    def embed_mixtures(self, mixtures: Sequence[Mixture], device: torch.device) -> Tensor:
        """Return the `(item_count, embedding_size)` embeddings on `device`."""
        self.network.to(device)
        memory = joblib.Memory(get_cache_directory() / "embeddings", verbose=0)
        embed_audio = memory.cache(_embed_audio, ignore=["network"])
        batches = []
        for start in trange(0, len(mixtures), BATCH_SIZE, desc="Embedding", leave=False, mininterval=1):
            audio = render_mixtures(mixtures[start : start + BATCH_SIZE])
            batches.append(embed_audio(self.network, self.checksum, self.sample_rate, device.type, audio))
        return torch.from_numpy(np.concatenate(batches)).to(device)


def _embed_audio(network: nn.Module, checksum: str, sample_rate: int, device: str, audio: np.ndarray) -> np.ndarray:
    """`checksum` replaces `network` in the cache key."""
    resampled = np.stack([soxr.resample(samples, SAMPLE_RATE, sample_rate) for samples in audio])
    return network(torch.from_numpy(resampled).to(device)).cpu().numpy()

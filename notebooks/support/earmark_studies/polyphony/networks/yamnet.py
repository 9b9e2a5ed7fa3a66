"""The frozen YAMNet with its own front end, as an embedder in PANN's recipe."""

import pooch
import torch
from torch import Tensor, nn

from earmark.polyphony.loading import YAMNET_PATH, load_yamnet
from earmark_studies.polyphony.networks.inputs import Embedder

SAMPLE_RATE = 16_000
WINDOW_SIZE = 400
HOP = 160
FFT_SIZE = 512
PATCH_FRAMES = 96
PATCH_HOP = 80  # six patches then cover 5 s
EMBEDDING_SIZE = 1024


class ClipYAMNet(nn.Module):
    """Maps `(batch_size, sample_count)` audio at 16 kHz, of at least 0.975 s, to `(batch_size, 1024)`.

    Patch embeddings are pooled as CNN14 pools over time: the maximum plus the mean.
    """

    def __init__(self) -> None:
        super().__init__()
        self.yamnet = load_yamnet()

    def forward(self, audio: Tensor) -> Tensor:
        embeddings = self.embed_patches(audio)
        return embeddings.amax(dim=1) + embeddings.mean(dim=1)

    def embed_patches(self, audio: Tensor) -> Tensor:
        """Return the embedding of each patch of 96 frames, `(batch_size, patch_count, 1024)`."""
        frames = audio.unfold(1, WINDOW_SIZE, HOP) * torch.hann_window(WINDOW_SIZE, device=audio.device)
        log_mel = self.yamnet.mel_filters(torch.fft.rfft(frames, FFT_SIZE).abs()).log()
        patches = log_mel.unfold(1, PATCH_FRAMES, PATCH_HOP).mT  # (batch_size, patch_count, 96, 64)
        return torch.stack([self.yamnet.embed_patches(clip) for clip in patches])  # one clip fits in the cache


def load_embedder() -> Embedder:
    """Load the weights that ship with the library."""
    return Embedder(ClipYAMNet(), SAMPLE_RATE, pooch.file_hash(str(YAMNET_PATH)))

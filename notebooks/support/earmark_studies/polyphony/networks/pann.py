"""The frozen CNN14 of Kong et al. (2020), with its own front end, and the paper's head on top of it."""

from pathlib import Path

import librosa
import pooch
import torch
from torch import Tensor, nn

from earmark import datasets
from earmark_studies.downloads import download_doi
from earmark_studies.polyphony.networks.inputs import Embedder
from earmark_studies.polyphony.networks.torch_files import find_mismatched_key, read_state_dict

CHECKPOINT = "Cnn14_emb512_mAP=0.420.pth"
# Sources differ on which record holds the checkpoint.
DOIS = ("10.5281/zenodo.3987831", "10.5281/zenodo.3960586")
SAMPLE_RATE = 32_000
FFT_SIZE = 1024
HOP = 320
BAND_COUNT = 64
EMBEDDING_SIZE = 512
CHANNELS = (1, 64, 128, 256, 512, 1024, 2048)
BLOCK_NUMBERS = range(1, len(CHANNELS))


class _ConvolutionBlock(nn.Module):
    def __init__(self, input_channels: int, output_channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(input_channels, output_channels, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(output_channels)
        self.conv2 = nn.Conv2d(output_channels, output_channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(output_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu()
        return self.bn2(self.conv2(x)).relu()


class CNN14(nn.Module):
    """Maps `(batch_size, sample_count)` audio at 32 kHz to `(batch_size, 512)`. Layers have the checkpoint's names."""

    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        filters = librosa.filters.mel(sr=SAMPLE_RATE, n_fft=FFT_SIZE, n_mels=BAND_COUNT, fmin=50, fmax=14_000)
        self.register_buffer("filters", torch.from_numpy(filters), persistent=False)
        self.bn0 = nn.BatchNorm2d(BAND_COUNT)
        for number in BLOCK_NUMBERS:
            self.add_module(f"conv_block{number}", _ConvolutionBlock(CHANNELS[number - 1], CHANNELS[number]))
        self.fc1 = nn.Linear(CHANNELS[-1], EMBEDDING_SIZE)
        self.requires_grad_(False).eval()

    def forward(self, audio: Tensor) -> Tensor:
        window = torch.hann_window(FFT_SIZE, device=audio.device)
        power = torch.stft(audio, FFT_SIZE, HOP, window=window, return_complex=True).abs().square()
        decibels = 10 * (self.filters @ power).clamp_min(1e-10).log10()
        x = self.bn0(decibels[..., None]).permute(0, 3, 2, 1)  # (batch_size, 1, frame_count, band_count)
        for number in BLOCK_NUMBERS:
            x = self.get_submodule(f"conv_block{number}")(x)
            if number != BLOCK_NUMBERS[-1]:
                x = nn.functional.avg_pool2d(x, 2)
        x = x.mean(dim=3)
        return self.fc1(x.amax(dim=2) + x.mean(dim=2)).relu()


def build_head(output_count: int, embedding_size: int = EMBEDDING_SIZE) -> nn.Module:
    """Build the only trainable part: `embedding_size` -> 128 -> `output_count`."""
    return nn.Sequential(nn.Linear(embedding_size, 128), nn.ReLU(), nn.Linear(128, output_count))


def load_embedder(checkpoint: Path) -> Embedder:
    """Load CNN14 from a checkpoint of the published layout."""
    saved = read_state_dict(checkpoint)
    network = CNN14()
    expected = network.state_dict()
    if key := find_mismatched_key(saved, expected, expected):
        raise ValueError(f"{checkpoint} does not have the layout of {CHECKPOINT}, first at {key}")
    network.load_state_dict({key: saved[key] for key in expected})
    return Embedder(network, SAMPLE_RATE, pooch.file_hash(str(checkpoint)))


def find_checkpoint(weights: str) -> Path:
    """Return the checkpoint that `weights` names: a path, "download", or "" for one downloaded earlier."""
    if weights not in ("", "download"):
        path = Path(weights).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"pann_weights must be 'download' or a file, and there is no file {weights}")
        return path
    path = datasets.get_data_directory() / "pann" / CHECKPOINT
    if path.exists():
        return path
    if not weights:
        raise datasets.DataUnavailableError(
            "the AudioSet weights were not given; set pann_weights to 'download' or a path"
        )
    return _download_checkpoint(path.parent)


def _download_checkpoint(directory: Path) -> Path:
    for doi in DOIS:
        try:
            (path,) = download_doi(doi, directory, [CHECKPOINT])
        except datasets.DataUnavailableError as error:
            cause = error
        else:
            return path
    raise datasets.DataUnavailableError(
        f"{CHECKPOINT} could not be fetched from doi:{' or doi:'.join(DOIS)} ({cause}); "
        "download it and give its path as pann_weights"
    )

"""Power spectra with their two reference levels, the input of `SyllableDetector`; and Otsu's detector.

The noise floor of each band is its mean power in the quietest steps. The loud level is the 99th percentile of the
steps' power; in a recording without a bird it lies just above the floor. Digital silence is excluded from both. No
level is absolute, so gain changes nothing. Spectra have two time steps for each frame.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from earmark.birds.events import find_mask_spans, rasterize_spans
from earmark.birds.features import BAND_HZ, DC_BANDS, HOP, MIN_POWER, SAMPLE_RATE, compute_stft, find_silent_frames
from earmark.tensor_ops import compute_power

WINDOW_SIZE = 256
STEP_SIZE = HOP // 2
STEPS_PER_S = SAMPLE_RATE / STEP_SIZE
LEVEL_BINS = slice(2, 114)
LEVEL_BAND_HZ = np.fft.rfftfreq(WINDOW_SIZE, 1 / SAMPLE_RATE)[LEVEL_BINS]
BAND_LIMITS_HZ = (190, 10_600)
OTSU_BAND_HZ = (500, 8000)
SONG_BANDS = slice(int(np.searchsorted(LEVEL_BAND_HZ, 500)), None)  # levels ignore the rumble below
QUIET_FRACTION = 0.15
LOUD_QUANTILE = 0.99

DISTINCT_RATIO = 10  # of a band's power over its median; noise averaged over four windows never reaches it

MAX_SOUND_STEPS = round(3 * STEPS_PER_S)  # a sound that lasts longer is a background
CELL_STEPS = 4  # averaged, so that steady noise varies by under 1 dB
BACKGROUND_RANGE_DB = 4  # closer backgrounds share their levels
STEADY_RANGE_DB = 3
MIN_STEADY_FRACTION = 0.2  # of a background's time; dense song, whose gaps never settle, has less
BURST_RATIO = 30  # a burst holds all the steps whose power is within this factor of the loud level
MAX_BURST_COUNT = 3  # more are the syllables of a short song
MIN_BACKGROUND_STEPS = 10
MIN_TONALITY = 20  # a quiet step's highest band over its neighbours; noise has about 6
ISOLATED_FLOOR = 1e-4  # relative to the loud level, for a sound without any background


class Levels(NamedTuple):
    """A batch of spectra and their reference levels, all in the same unit of power."""

    power: Tensor  # (batch_size, step_count, band_count)
    noise_floor: Tensor  # (batch_size, 1 or step_count, band_count)
    loud_level: Tensor  # (batch_size, 1 or step_count, 1)

    def slice_steps(self, steps: slice) -> Levels:
        """Select some time steps."""
        return Levels(*(tensor[:, steps] if tensor.shape[1] > 1 else tensor for tensor in self))


class _Spectra(NamedTuple):
    power: Tensor  # (batch_size, step_count, band_count)
    level: Tensor  # (batch_size, step_count): the mean power of the song bands
    loudness: Tensor  # the same for the fourth root of the power, so that no single band decides
    is_signal: Tensor


def compute_levels(audio: np.ndarray | Tensor) -> Levels:
    """Analyse 24 kHz audio of shape ``(..., sample_count)``, with one pair of reference levels for each row."""
    spectra = _compute_spectra(audio)
    loud_level = _measure_loud_level(spectra, spectra.is_signal)
    return Levels(spectra.power, _measure_floor(spectra, spectra.is_signal, loud_level), loud_level)


def track_levels(audio: np.ndarray) -> Levels:
    """Analyse one recording at 24 kHz, with reference levels that follow it.

    Each background, such as the time before and after a gain step, has the levels that it would have alone. A burst
    has its own loud level. On a steady background, the result is that of `compute_levels`.
    """
    spectra = _compute_spectra(audio)
    parts = []
    for in_background in _split_backgrounds(spectra):
        is_burst = _find_bursts(spectra, in_background)
        loud_level = _measure_loud_level(spectra, in_background & ~is_burst)
        noise_floor = _measure_floor(spectra, in_background, loud_level)
        if _is_isolated(spectra, in_background, noise_floor, loud_level):
            noise_floor = noise_floor.minimum(ISOLATED_FLOOR * loud_level)
        parts.append((in_background, noise_floor, loud_level))
        if is_burst.any():
            parts.append((is_burst, noise_floor, _measure_loud_level(spectra, is_burst)))
    masks, noise_floors, loud_levels = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
    if len(parts) == 1:
        return Levels(spectra.power, noise_floors, loud_levels)
    part_indices = (masks * torch.arange(len(parts))[:, None]).amax(dim=0)
    return Levels(spectra.power, noise_floors[None, part_indices, 0], loud_levels[None, part_indices, 0])


def compute_otsu_threshold(values: np.ndarray) -> float:
    """Return the value that maximizes the variance between the two classes that it separates (Otsu, 1979)."""
    ordered = np.sort(values.astype(float))
    lower_counts = np.arange(1, len(ordered))
    sums = (ordered - ordered.mean()).cumsum()[:-1]
    return float(ordered[np.argmax(sums**2 / (lower_counts * lower_counts[::-1])) if len(sums) else 0])


def compute_otsu_logits(audio: np.ndarray, frames: slice, min_contrast_db: float = 6) -> Tensor:
    """Compute the level over Otsu's threshold in dB, for some frames of 24 kHz audio.

    Each background has its own threshold, from which bursts are excluded. It lies at least `min_contrast_db` above
    the tenth percentile, which steady noise never reaches by default, unless the sound has no background.
    """
    power = compute_power(compute_stft(audio))
    level_db = 10 * power[slice(*BAND_HZ.searchsorted(OTSU_BAND_HZ))].sum(dim=0).clamp_min(MIN_POWER).log10()
    is_signal = ~find_silent_frames(power[DC_BANDS:].mean(dim=0), power[0], dynamic_range_db=120)
    spectra = _compute_spectra(audio[: len(level_db) * HOP])
    logits = torch.full_like(level_db, -torch.inf)
    for in_background in _split_backgrounds(spectra):
        is_ordinary = in_background & ~_find_bursts(spectra, in_background)
        values_db = level_db[is_signal & is_ordinary.view(-1, 2).all(dim=1)].numpy()
        if not len(values_db):
            continue
        threshold_db = max(compute_otsu_threshold(values_db), np.percentile(values_db, 10) + min_contrast_db)
        loud_level = _measure_loud_level(spectra, is_ordinary)
        if _is_isolated(spectra, in_background, _measure_floor(spectra, in_background, loud_level), loud_level):
            threshold_db = values_db.max() - 30
        logits = logits.where(~in_background.view(-1, 2).any(dim=1), level_db - threshold_db)
    return logits[frames]


def count_sounds_above(audio: np.ndarray, rate: float, max_hz: float) -> int:
    """Count the short spans of audio at `rate` Hz whose distinct sounds all lie above `max_hz`."""
    window_size = 2 ** round(np.log2(rate / max_hz * 50))
    if len(audio) < 8 * window_size:
        return 0
    windows = torch.tensor(audio).unfold(0, 4 * window_size, 4 * window_size).unflatten(1, (4, -1))
    power = compute_power(torch.fft.rfft(windows * torch.hann_window(window_size))).mean(dim=1)
    background = power[:: 1 + len(power) // 64].median(dim=0).values
    distinct_power = power * (power > DISTINCT_RATIO * background)
    edge = int(max_hz / rate * window_size) + 1
    inside = slice(edge // 20, edge)
    above, peak_indices = distinct_power[:, edge:].max(dim=1)
    # Syllables have faint parts just over the band, and a codec switches its highest bands on and off.
    is_strong = (above > 0.5 * power[:, inside].amax(dim=1)) | (peak_indices > edge)
    nearby_inside = _dilate(distinct_power[None, :, inside].amax(dim=2), 2)[0]
    return int((is_strong & (above > 10 * nearby_inside)).sum())


def _compute_spectra(audio: np.ndarray | Tensor) -> _Spectra:
    spectrum = compute_stft(audio.reshape(-1, audio.shape[-1]), WINDOW_SIZE, STEP_SIZE).mT
    power = compute_power(spectrum[..., LEVEL_BINS])
    level = power[..., SONG_BANDS].mean(dim=2)
    loudness = power[..., SONG_BANDS].sqrt().sqrt_().mean(dim=2)
    is_silent = find_silent_frames(level, compute_power(spectrum[..., 0]), dynamic_range_db=100)
    return _Spectra(power, level, loudness, ~is_silent)


def _compute_quantile(values: Tensor, mask: Tensor, fraction: float) -> Tensor:
    """Compute a quantile of each row's selected values; infinity if there are none."""
    last_rank = (mask.sum(dim=1, keepdim=True) - 1).clamp_min(0)
    ranks = (fraction * last_rank).ceil().long()
    selected = values.where(mask, torch.inf)
    if len(values) == 1:  # ten times as fast as sorting, but it takes one rank for all rows
        return selected.kthvalue(int(ranks) + 1, dim=1, keepdim=True).values
    return selected.sort(dim=1).values.gather(1, ranks)


def _measure_loud_level(spectra: _Spectra, mask: Tensor) -> Tensor:
    return _compute_quantile(spectra.level, mask, LOUD_QUANTILE).nan_to_num(posinf=1)[..., None]


def _measure_floor(spectra: _Spectra, mask: Tensor, loud_level: Tensor) -> Tensor:
    is_quiet = (mask & (spectra.loudness <= _compute_quantile(spectra.loudness, mask, QUIET_FRACTION))).float()[:, None]
    noise_floor = is_quiet @ spectra.power / is_quiet.sum(dim=2, keepdim=True).clamp_min(1)
    # Bands that resampling has emptied, and noise 70 dB under the loud level, stay near zero after whitening.
    typical_floor = noise_floor.sort(dim=2).values[..., 3 * len(LEVEL_BAND_HZ) // 4, None]
    return noise_floor.maximum(torch.maximum(1e-3 * typical_floor, 1e-7 * loud_level).clamp_min(MIN_POWER))


def _split_backgrounds(spectra: _Spectra) -> list[Tensor]:
    """Return a mask of one recording's steps for each level that its background takes, from the lowest."""
    loudness_db = 40 * spectra.loudness[spectra.is_signal].log10()
    if len(loudness_db) < MAX_SOUND_STEPS / 2:
        return [spectra.is_signal]
    cells_db = nn.functional.avg_pool1d(loudness_db[None], CELL_STEPS, ceil_mode=True)
    # A morphological opening removes every rise that is shorter than its window, and keeps steps where they are.
    radius = MAX_SOUND_STEPS // CELL_STEPS // 2
    background_db = _dilate(-_dilate(-cells_db, radius), radius)
    is_steady = cells_db < background_db + STEADY_RANGE_DB

    ranks = torch.zeros_like(cells_db)
    is_higher = background_db >= background_db.min() + BACKGROUND_RANGE_DB
    while is_higher.any():
        in_range = is_higher & (background_db < background_db[is_higher].min() + BACKGROUND_RANGE_DB)
        if in_range.sum() >= radius and is_steady[in_range].float().mean() >= MIN_STEADY_FRACTION:
            ranks += is_higher
        is_higher &= ~in_range
    step_ranks = torch.full_like(spectra.level, -1)
    # A cell that holds a transition belongs to the louder side.
    step_ranks[spectra.is_signal] = _dilate(ranks, 1)[0].repeat_interleave(CELL_STEPS)[: len(loudness_db)]
    return [step_ranks == rank for rank in range(int(ranks.max()) + 1)]


def _find_bursts(spectra: _Spectra, mask: Tensor) -> Tensor:
    """Mark up to three short sounds that are far louder than all the others in `mask`."""
    is_loud = (mask & (BURST_RATIO * spectra.level > _measure_loud_level(spectra, mask)[0]))[0].numpy()
    levels = spectra.level[mask].numpy()
    has_few_peaks = len(find_mask_spans(is_loud)) <= MAX_BURST_COUNT and is_loud.sum() < MAX_SOUND_STEPS
    if not has_few_peaks or len(levels) < 1.5 * MAX_SOUND_STEPS:
        return torch.zeros_like(mask)
    # A burst includes its decay, down to the level of the other sounds.
    spans = find_mask_spans(spectra.level[0] > np.sort(levels)[-MAX_SOUND_STEPS])
    spans = spans[[is_loud[start:stop].any() for start, stop in spans]]
    is_burst = mask & torch.from_numpy(rasterize_spans(spans, len(is_loud)))
    # Where the rest is only background, the loud sounds are the recording's calls.
    has_other_sounds = _measure_loud_level(spectra, mask & ~is_burst) > 4 * np.quantile(levels, QUIET_FRACTION)
    return is_burst & has_other_sounds[0]


def _is_isolated(spectra: _Spectra, mask: Tensor, noise_floor: Tensor, loud_level: Tensor) -> bool:
    """Return whether `mask` holds only short sounds with no background, so that `noise_floor` is a part of them.

    That is so if the quietest steps are tonal, by more than any sound rises over them, or if they are not steady.
    """
    if not 0 < np.diff(find_mask_spans(mask[0])).max(initial=0) < MAX_SOUND_STEPS:
        return False
    loudness_db = 40 * spectra.loudness[mask].log10()
    quiet_power = spectra.power[mask][loudness_db <= loudness_db.median(), SONG_BANDS]
    neighbourhoods = quiet_power.unfold(1, 9, 1)[torch.arange(len(quiet_power)), quiet_power[:, 4:-4].argmax(dim=1)]
    tonality = (neighbourhoods[:, 4] / neighbourhoods.median(dim=1).values).median()
    if tonality > MIN_TONALITY * loud_level / noise_floor[..., SONG_BANDS].mean():
        return True
    # The first and the last step hold the window's padding.
    lowest_db = loudness_db.sort().values[min(2, len(loudness_db) - 1)]
    steady_count = (loudness_db < lowest_db + STEADY_RANGE_DB).sum()
    return bool(steady_count < min(MIN_BACKGROUND_STEPS, 0.7 * len(loudness_db)))


def _dilate(values: Tensor, radius: int) -> Tensor:
    return nn.functional.max_pool1d(values, 2 * radius + 1, 1, radius)

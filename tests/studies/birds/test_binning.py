"""The `definition` cells of 03_dcca_vs_bdcca."""

import numpy as np
import pytest
import torch

from earmark.io.disk_array import write_disk_array
from earmark_studies.birds.dcca.blocks import Block, PairedClips
from earmark_studies.birds.dcca.definitions import load_definitions


@pytest.fixture
def definitions():
    torch.manual_seed(0)
    return load_definitions()


def create_clips(clip_count):
    """Every value of clip `index` is `index + 1`."""
    arrays = [write_disk_array([np.full((20, 20), index + 1.0)]) for index in range(clip_count)]
    return PairedClips([Block("x", 0, torch.zeros(20), (array, array)) for array in arrays], torch.device("cpu"))


def test_equation_4(definitions):
    assert definitions.assign_bins(torch.tensor([0, 1, 10, 11, 55, 100]), 10).tolist() == [1, 1, 1, 2, 6, 10]


def test_m_counts_the_frames_over_the_threshold(definitions):
    logits = torch.tensor([[0.55, 0.61, 0.9], [0.1, 0.2, 0.59]]).logit()
    assert definitions.MAPPINGS["count"](logits).tolist() == [2, 0]


def test_no_vocal_frame_is_an_error_that_says_why(definitions):
    with pytest.raises(ValueError, match="M = 0"):
        definitions.assign_bins(torch.zeros(4), 10)


@pytest.mark.parametrize("is_preloaded", [False, True])
def test_bins_are_drawn_equally_and_only_thin_ones_are_masked(definitions, is_preloaded):
    clips = create_clips(20)
    if is_preloaded:
        clips.device_views = clips.read_views(torch.arange(20))
    sampler = definitions.BalancedSampler(clips, torch.tensor([1] * 18 + [4, 10]))
    mic, acc = sampler.load_views(sampler.draw_indices(2000))
    clip_numbers = mic.amax((1, 2))
    assert torch.equal(clip_numbers, acc.amax((1, 2)))
    assert [(clip_numbers == number).float().mean() for number in (19, 20)] == pytest.approx([1 / 3, 1 / 3], abs=0.03)
    assert mic[clip_numbers <= 18].all()
    assert not mic[clip_numbers > 18].all()
    assert not torch.equal(mic, acc)
    assert clips.read_views(torch.arange(20))[0].all()


def test_one_bin_is_plain_dcca(definitions):
    sampler = definitions.BalancedSampler(create_clips(4), torch.ones(4, dtype=int))
    mic, acc = sampler.load_views(sampler.draw_indices(2000))
    assert torch.equal(mic, acc)
    assert mic.mean() == pytest.approx(2.5, abs=0.1)

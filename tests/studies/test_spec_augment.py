import torch

from earmark_studies.spec_augment import apply_grid_distortion, apply_spec_augment


def test_spec_augment_masks_whole_bands_and_frames_within_its_limits():
    torch.manual_seed(0)
    masked = apply_spec_augment(torch.ones(200, 40, 60), bands=0.2, frames=0.1, probability=1) == 0
    bands, frames = masked.all(dim=2), masked.all(dim=1)
    assert torch.equal(masked, bands[:, :, None] | frames[:, None])
    assert (bands.sum(dim=1).max(), frames.sum(dim=1).max()) == (8, 6)


def test_grid_distortion_keeps_the_order_and_the_edges():
    torch.manual_seed(0)
    ramp = torch.linspace(0, 1, 50).expand(8, 20, 50)
    warped = apply_grid_distortion(ramp, probability=1)
    assert (warped.diff() > 0).all() and (warped - ramp).abs().max() > 0.02
    torch.testing.assert_close(warped[..., [0, -1]], ramp[..., [0, -1]])
    torch.testing.assert_close(apply_grid_distortion(ramp, probability=0), ramp)

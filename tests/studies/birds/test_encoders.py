import pytest
import torch

from earmark.birds import models
from earmark_studies.birds.dcca.cpu_kernels import Encoder


@pytest.mark.parametrize("frame_count", [3, 10, 48])
@pytest.mark.parametrize("is_training", [True, False])
def test_winograds_convolution_gives_the_outputs_gradients_and_statistics_of_pytorchs(frame_count, is_training):
    torch.manual_seed(0)
    encoder = Encoder(20).train(is_training)
    reference = models.Encoder(20).train(is_training)
    reference.load_state_dict(encoder.state_dict())
    x = torch.randn(4, 20, frame_count)
    outputs = [encoder(x), reference.blocks(x[:, :, None])[:, :, 0]]
    for output in outputs:
        output.square().mean().backward()
    torch.testing.assert_close(*outputs, atol=1e-3, rtol=0)
    torch.testing.assert_close(encoder.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)
    for parameter, expected in zip(encoder.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, expected.grad, atol=1e-4, rtol=1e-2)

"""The VGG in the blocked layout, against the library's."""

import pytest
import torch

from earmark.polyphony.models import VGG
from earmark_studies.polyphony.networks.classifiers import build_vgg


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This PyTorch build has no oneDNN")
@pytest.mark.parametrize("shape", [(2, 1, 42, 83), (1, 1, 16, 16)])
def test_the_blocked_layout_gives_the_same_gradients_statistics_and_predictions(shape, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    outcomes = []
    for build_model in (VGG, build_vgg):
        torch.manual_seed(0)
        model = build_model(6).to(memory_format=torch.channels_last)
        x = torch.randn(shape)
        model(x).square().mean().backward()
        outcomes.append([[weights.grad for weights in model.parameters()], model.state_dict(), model.eval()(x)])
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-3)

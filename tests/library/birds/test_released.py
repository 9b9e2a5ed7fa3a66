import sys

import numpy as np
import pytest
import torch

from earmark import datasets
from earmark.birds import released


def test_invalid_shape_or_name_is_rejected():
    with pytest.raises(ValueError, match="257, 375"):
        released.predict("mic", np.zeros((257, 375)))
    with pytest.raises(ValueError, match="mic, acc, bdcca"):
        released.predict("dcca", np.zeros((1, 257, 375)))


@pytest.fixture
def empty_model_cache():
    released.load_detector.cache_clear()
    released.load_encoder.cache_clear()


@pytest.mark.needs("bdcca-release")
def test_predict_preserves_the_rng_state(empty_model_cache):
    pytest.importorskip("h5py")
    expected = torch.get_rng_state()
    released.predict("bdcca", np.zeros((1, 257, 375)))
    assert torch.equal(torch.get_rng_state(), expected)


def test_missing_h5py_is_reported_before_any_download(empty_model_cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delattr(datasets, "fetch")
    assert "h5py" in released.get_unavailable_reason()
    with pytest.raises(ModuleNotFoundError, match="need h5py"):
        released.predict("mic", np.zeros((1, 257, 375)))

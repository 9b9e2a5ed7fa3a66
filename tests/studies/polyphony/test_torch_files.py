from pathlib import Path

import numpy as np
import pytest
import torch

from earmark_studies.polyphony.networks.torch_files import read_state_dict

pytestmark = pytest.mark.parametrize("is_zip", [False, True], ids=["legacy", "zip"])


def create_marker_file(path):
    Path(path).touch()


class MarkerCall:
    """Pickles as a call of `create_marker_file`."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return create_marker_file, (str(self.path),)


def save_checkpoint(contents, directory, is_zip):
    torch.save(contents, directory / "checkpoint.pth", _use_new_zipfile_serialization=is_zip)
    return directory / "checkpoint.pth"


def test_tensors_are_read_beside_numpy_sampler_state(tmp_path, is_zip):
    matrix = torch.arange(24.0).reshape(4, 6)
    state = torch.nn.BatchNorm1d(3).state_dict()
    state.update(
        matrix=matrix,
        view=matrix[1:, ::2].T,
        half=matrix.bfloat16(),
        empty=torch.zeros(0),
        parameter=torch.nn.Parameter(torch.ones(2)),
    )
    sampler = {"indexes_per_class": [np.arange(5)], "queue": [np.int64(3)], "random": np.random.RandomState(0)}
    path = save_checkpoint({"iteration": 7, "sampler": sampler, "model": state}, tmp_path, is_zip)
    torch.testing.assert_close(read_state_dict(path), dict(state), atol=0, rtol=0)


def test_a_function_named_by_the_file_is_not_called(tmp_path, is_zip):
    marker = tmp_path / "marker"
    path = save_checkpoint({"extra": MarkerCall(marker), "weight": torch.ones(2)}, tmp_path, is_zip)
    assert list(read_state_dict(path)) == ["weight"]
    assert not marker.exists()
    torch.load(path, weights_only=False)  # the control: an unrestricted loader does call it
    assert marker.exists()


def test_a_truncated_file_is_refused(tmp_path, is_zip):
    path = save_checkpoint({"weight": torch.ones(500)}, tmp_path, is_zip)
    contents = path.read_bytes()
    for size in [*range(0, len(contents), 97), len(contents) - 1]:
        path.write_bytes(contents[:size])
        with pytest.raises(ValueError, match="not an intact PyTorch checkpoint"):
            read_state_dict(path)


def test_a_pickled_module_is_refused(tmp_path, is_zip):
    path = save_checkpoint({"model": torch.nn.Linear(2, 2)}, tmp_path, is_zip)
    with pytest.raises(ValueError, match="state dict"):
        read_state_dict(path)

from pathlib import Path

import numpy as np
import pytest

from earmark import datasets
from earmark.birds import released
from earmark_studies.birds.data.tworadiobirds import encode_spectrograms, load_clips, read_clip

EXPECTED = Path(__file__).parents[4] / "shared/expected/released_models.npz"


@pytest.fixture(scope="module")
def keras_outputs():
    if reason := released.get_unavailable_reason():
        pytest.skip(reason)
    if not (EXPECTED.exists() and datasets.is_downloaded("bdcca-release")):
        pytest.skip("needs bdcca-release, and Keras's outputs in ../shared/expected/released_models.npz")
    with np.load(EXPECTED) as outputs:
        return dict(outputs)


@pytest.mark.parametrize(("name", "view"), [("mic", "mic"), ("acc", "acc"), ("bdcca", "mic")])
def test_the_detectors_agree_with_keras(keras_outputs, name, view):
    probabilities = released.predict(name, load_clips("labelled", view))
    np.testing.assert_allclose(
        probabilities, keras_outputs[f"{name}_probability"].reshape(probabilities.shape), atol=1e-3
    )


@pytest.mark.parametrize("name", ["dcca", "bdcca"])
def test_the_encoders_agree_with_keras(keras_outputs, name):
    embeddings = [encode_spectrograms(name, view, load_clips("labelled", view)[2:3])[0] for view in ("mic", "acc")]
    np.testing.assert_allclose(np.vstack(embeddings).T, keras_outputs[f"{name}_embeddings_clip2"], atol=1e-3)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant != 63, reason="NumPy has no x86 float128 here to compare with")
@pytest.mark.parametrize("order", ["C", "F"])
def test_float128_is_read_as_numpy_reads_it(tmp_path, order):
    values = np.random.default_rng(0).normal(0, 40, (5, 7)).astype(np.longdouble, order=order) / 3
    values[0, :3] = 0, -80, 1e-30
    np.save(path := tmp_path / "clip.npy", values)
    np.testing.assert_array_equal(read_clip(path), np.load(path).astype(np.float32))

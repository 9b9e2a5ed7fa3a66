from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg
from sklearn.cross_decomposition import CCA

from earmark.losses import cca_loss, compute_canonical_correlations


def generate_views(seed, samples=200, dims=(4, 3)):
    rng = np.random.default_rng(seed)
    hidden = rng.normal(size=(samples, 2))
    return [torch.tensor(hidden @ rng.normal(size=(2, d)) + rng.normal(size=(samples, d))) for d in dims]


@given(st.integers(0, 1000))
def test_loss_equals_the_closed_form(seed):
    h1, h2 = generate_views(seed)
    c = np.cov(h1.T, h2.T) + 1e-4 * np.eye(7)
    t = linalg.inv(linalg.sqrtm(c[:4, :4])) @ c[:4, 4:] @ linalg.inv(linalg.sqrtm(c[4:, 4:]))
    assert cca_loss(h1, h2).item() == pytest.approx(-np.linalg.norm(t, "nuc"))
    assert cca_loss(h1, h2, top=1).item() == pytest.approx(-np.linalg.norm(t, 2))


def test_correlations_agree_with_scikit_learn():
    h1, h2 = generate_views(0)
    a, b = CCA(3, tol=1e-12, max_iter=5000).fit_transform(h1.numpy(), h2.numpy())
    expected = [np.corrcoef(x, y)[0, 1] for x, y in zip(a.T, b.T, strict=True)]
    np.testing.assert_allclose(compute_canonical_correlations(h1, h2, ridge=0), expected, atol=1e-5)


@given(st.integers(0, 1000))
def test_loss_is_invariant_to_an_invertible_map_of_a_view(seed):
    h1, h2 = generate_views(seed)
    mixed = h1 @ torch.tensor(np.random.default_rng(seed).normal(size=(4, 4)) + 5 * np.eye(4)) + 7
    assert cca_loss(mixed, h2, ridge=0).item() == pytest.approx(cca_loss(h2, h1, ridge=0).item())


@pytest.mark.parametrize("options", [{}, {"top": 1}, {"weights": torch.arange(12.0) / 3}])
def test_first_and_second_derivatives_match_finite_differences(options):
    views = [view.requires_grad_() for view in generate_views(0, samples=12, dims=(3, 2))]
    assert torch.autograd.gradcheck(partial(cca_loss, **options), views)
    assert torch.autograd.gradgradcheck(partial(cca_loss, **options), views)


ORTHOGONAL = torch.tensor(linalg.hadamard(64)[:, 1:], dtype=torch.float32)


@pytest.mark.parametrize(
    ("h1", "h2", "total"),
    [
        pytest.param(ORTHOGONAL[:, :4], ORTHOGONAL[:, :4], 4, id="identical views"),
        pytest.param(
            ORTHOGONAL[:, :4], 0.6 * ORTHOGONAL[:, :4] + 0.8 * ORTHOGONAL[:, 4:8], 2.4, id="repeated singular values"
        ),
        pytest.param(ORTHOGONAL[:, :4] * torch.tensor([1, 1, 0, 0]), ORTHOGONAL[:, :4], 2, id="dead units"),
        pytest.param(torch.zeros(64, 4), torch.ones(64, 4), 0, id="all dead"),
    ],
)
def test_gradients_stay_finite(h1, h2, total):
    h1, h2 = h1.clone().requires_grad_(), h2.clone().requires_grad_()
    (loss := cca_loss(h1, h2)).backward()
    assert loss.item() == pytest.approx(-total, abs=1e-3)
    assert h1.grad.isfinite().all() and h2.grad.isfinite().all()


@pytest.mark.parametrize(("shapes", "reason"), [([(40, 50), (40, 50)], "too few"), ([(9, 2), (8, 2)], "equal samples")])
def test_invalid_shapes_are_rejected(shapes, reason):
    with pytest.raises(ValueError, match=reason):
        cca_loss(*map(torch.zeros, shapes))


@pytest.mark.parametrize(
    ("dtype1", "dtype2", "expected_dtype"),
    [
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (torch.float16, torch.float32, torch.float32),
        (torch.int64, torch.float32, torch.float32),
        (torch.int32, torch.int64, torch.float32),
        (torch.float32, torch.float64, torch.float64),
    ],
)
def test_views_are_promoted(dtype1, dtype2, expected_dtype):
    h1, h2 = generate_views(0)
    h1 = (10 * h1 + 100).to(dtype1)
    h2 = (10 * h2).to(dtype2)
    with torch.autocast("cpu", torch.bfloat16):
        loss = cca_loss(h1, h2)
    assert loss.dtype == expected_dtype
    assert loss.item() == pytest.approx(cca_loss(h1.double(), h2.double()).item(), rel=1e-6)


def test_duplicate_units_of_large_variance_stay_positive_definite():
    h1, h2 = generate_views(0, samples=5000)
    duplicated = (1000 * h1).float().repeat(1, 5).requires_grad_()
    loss = cca_loss(duplicated, h2.float())
    loss.backward()
    assert loss.item() == pytest.approx(cca_loss(h1, h2).item(), abs=1e-3)
    assert duplicated.grad.isfinite().all()


@given(st.integers(0, 1000))
def test_integer_weights_equal_repeated_rows(seed):
    views = [view.requires_grad_() for view in generate_views(seed, samples=40)]
    repeats = torch.tensor(np.random.default_rng(seed).integers(0, 4, 40))
    loss = cca_loss(*views, ridge=0.1, weights=repeats)
    expected = cca_loss(*(view.repeat_interleave(repeats, dim=0) for view in views), ridge=0.1)
    torch.testing.assert_close(loss, expected, atol=1e-12, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(loss, views), torch.autograd.grad(expected, views))


@pytest.mark.parametrize("scale", [1e-60, 1 / 200, 1e60])
def test_scale_of_the_weights_does_not_matter(scale):
    h1, h2 = (view.float() for view in generate_views(0))
    weights = torch.linspace(0, 2, 200, dtype=torch.float64)
    expected = cca_loss(h1, h2, weights=weights).item()
    assert cca_loss(h1, h2, weights=scale * weights).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"weights": torch.ones(199)}, r"shape \(200,\)"),
        ({"weights": torch.arange(200.0) - 1}, "non-negative"),
        ({"weights": torch.full([200], torch.nan)}, "finite"),
        ({"weights": torch.zeros(200)}, "all zero"),
        ({"weights": torch.arange(200) < 4}, "4 samples are too few"),
        ({"ridge": -1}, "ridge must be"),
        ({"top": 0}, "top must be"),
    ],
)
def test_invalid_options_are_rejected(options, reason):
    with pytest.raises(ValueError, match=reason):
        cca_loss(*generate_views(0), **options)


@pytest.mark.parametrize(("value", "reason"), [(torch.nan, "NaN"), (0, "singular")])
def test_degenerate_views_are_rejected(value, reason):
    h1, h2 = generate_views(0)
    h1[:, 0] = value
    with pytest.raises(ValueError, match=reason):
        cca_loss(h1, h2, ridge=0)


def test_long_and_wide_views_give_the_generalized_eigenvalues():
    h1, h2 = generate_views(0, samples=2500, dims=(50, 31))
    c = np.cov(h1.T, h2.T)
    squared = linalg.eigvalsh(c[50:, :50] @ linalg.solve(c[:50, :50], c[:50, 50:]), c[50:, 50:])
    np.testing.assert_allclose(compute_canonical_correlations(h1, h2, ridge=0), np.sqrt(squared[::-1]), atol=1e-10)


class MpsTensor(torch.Tensor):
    """A CPU tensor that `MpsMode` treats as one on Apple's GPU."""

    device = torch.device("mps")
    is_cpu = False
    is_mps = True


class MpsMode(torch.overrides.TorchFunctionMode):
    """Emulates transfers to and from MPS, and its lack of float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_transfer = function is torch.Tensor.to and MpsTensor.device in args[1:2]
        if is_transfer:
            args = (args[0], "cpu", *args[2:])
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        result = result.as_subclass(MpsTensor) if is_transfer else result
        if isinstance(result, MpsTensor) and result.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        return result


@pytest.mark.parametrize("is_weighted", [False, True])
def test_device_without_float64_gives_the_loss_and_gradient_of_the_cpu(is_weighted):
    h1, h2 = torch.randn(2, 50, 3, generator=torch.Generator().manual_seed(0)).requires_grad_()
    weights = torch.arange(50.0) if is_weighted else None
    expected = cca_loss(h1, h2, weights=weights)
    with MpsMode():
        views = [view.to(MpsTensor.device) for view in (h1, h2)]
        loss = cca_loss(*views, weights=weights.to(MpsTensor.device) if is_weighted else None)
        correlations = compute_canonical_correlations(*views)
    assert loss.is_mps and correlations.is_mps and loss.item() == pytest.approx(expected.item(), rel=1e-6)
    assert torch.equal(torch.autograd.grad(loss, h1)[0], torch.autograd.grad(expected, h1)[0])

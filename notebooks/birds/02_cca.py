# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: -jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # From CCA to deep CCA
#
# Two sensors record one event, each with its own noise. What they have in common is likely to be the event. Canonical
# correlation analysis (CCA) finds that common part without labels. This notebook goes through Eqs. 1 to 3 of Kumar et
# al. on two small examples.
#
# **Reads** and **writes** nothing. **Next:** [03_dcca_vs_bdcca](03_dcca_vs_bdcca.ipynb).

# %% tags=["parameters"]
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from sklearn.cross_decomposition import CCA
from torch import nn

from earmark.losses import cca_loss, compute_canonical_correlations
from earmark.training import SEEDS, train_model
from earmark_studies import plots
from earmark_studies.parameters import check_parameters

check_parameters(globals(), seed=SEEDS)
plots.use_style()
rng = np.random.default_rng(seed)

# %% [markdown]
# ## Linear CCA
#
# CCA looks for a direction in each view along which the two correlate most (Eq. 1). Scale does not matter, so we may
# fix both variances at 1 (Eq. 2):
#
# $$(w_1^*, w_2^*) = \operatorname*{argmax}_{w_1, w_2} \frac{w_1' C_{12} w_2}{\sqrt{w_1' C_{11} w_1 \, w_2' C_{22} w_2}}
# = \operatorname*{argmax}_{w_1' C_{11} w_1 = w_2' C_{22} w_2 = 1} w_1' C_{12} w_2$$
#
# Our first example has two hidden signals, which each view mixes into four noisy channels.

# %%
hidden = rng.normal(size=(2000, 2))
x1, x2 = (hidden @ rng.normal(size=(2, 4)) + rng.normal(size=(2000, 4)) for _ in range(2))

# %% [markdown]
# Whiten each view, and the problem becomes a singular value decomposition. The singular values of
# $T = C_{11}^{-1/2} C_{12} C_{22}^{-1/2}$ are the *canonical correlations*.


# %%
def compute_inverse_root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors / np.sqrt(values) @ vectors.T


c = np.cov(x1.T, x2.T)
t = compute_inverse_root(c[:4, :4]) @ c[:4, 4:] @ compute_inverse_root(c[4:, 4:])
by_formula = np.linalg.svd(t, compute_uv=False)

# %% [markdown]
# scikit-learn gets there by iteration, and the library by Cholesky factors. All three should agree.

# %%
h1, h2 = CCA(4, tol=1e-12, max_iter=5000).fit_transform(x1, x2)
by_sklearn = [np.corrcoef(a, b)[0, 1] for a, b in zip(h1.T, h2.T, strict=True)]
by_library = compute_canonical_correlations(torch.tensor(x1), torch.tensor(x2), ridge=0).numpy()
pd.DataFrame({"the formula": by_formula, "scikit-learn": by_sklearn, "earmark": by_library}, index=range(1, 5)).round(3)

# %% [markdown]
# Two correlations stand out, one for each hidden signal. Their sum with the rest is the *total correlation*, the trace
# norm of $T$ (Eq. 3), and `cca_loss` is minus that:
#
# $$\mathrm{corr}(H_1, H_2) = \|T\|_{tr} = \mathrm{trace}\big((T'T)^{1/2}\big)$$
#
# Eq. 3 as printed can also be read as $\sqrt{\mathrm{trace}(T'T)}$, the Frobenius norm, which is what the authors' code
# computes. We take the trace norm, as their text and Andrew et al. (2013) do.

# %%
print(f"Trace norm {by_formula.sum():.3f}; Frobenius norm {np.linalg.norm(t):.3f}")
print(f"cca_loss {cca_loss(torch.tensor(x1), torch.tensor(x2), ridge=0):.3f}")

# %% [markdown]
# ## Why depth helps
#
# Now the views share one number, the *radius* of a point, but each puts the point at its own random angle. An
# oscillation is like that: two sensors agree on its amplitude and not on its phase. No straight direction reveals a
# radius.


# %%
def sample_rings(sample_count):
    radius = rng.uniform(0.5, 2, (sample_count, 1))
    angles = rng.uniform(0, 2 * np.pi, (2, sample_count, 1))
    views = radius * np.concatenate([np.cos(angles), np.sin(angles)], axis=2)
    view1, view2 = torch.tensor(views + 0.05 * rng.normal(size=views.shape)).float()
    return radius[:, 0], view1, view2


_, train1, train2 = sample_rings(2000)
radius, test1, test2 = sample_rings(1000)

# %% [markdown]
# Deep CCA puts a network $f_\theta$ before each view, and trains both on `cca_loss`.

# %%
plots.draw_diagram(
    *([f"View $X_{k}$", rf"Network $f_{{\theta_{k}}}$", f"Embedding $H_{k}$", "Total correlation"] for k in (1, 2))
)


# %%
def build_network():
    return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))


torch.manual_seed(seed)
f1 = build_network()
f2 = build_network()
history = train_model(nn.ModuleList([f1, f2]), lambda: cca_loss(f1(train1), f2(train2)), steps=200, learning_rate=1e-2)

# %%
with torch.no_grad():
    pairs = {"Linear CCA": CCA(1).fit(train1, train2).transform(test1, test2), "Deep CCA": (f1(test1), f2(test2))}
fig, axes = plt.subplots(1, 3, figsize=(10, 3.2))
style = {"hue": radius, "palette": "viridis", "s": 10, "linewidth": 0, "legend": False}
sns.scatterplot(x=test1[:, 0], y=test1[:, 1], ax=axes[0], **style)
axes[0].set(title="View 1", xlabel="Channel 1", ylabel="Channel 2")
for ax, (name, (h1, h2)) in zip(axes[1:], pairs.items(), strict=True):
    sns.scatterplot(x=h1[:, 0], y=h2[:, 0], ax=ax, **style).set(title=name, xlabel="$H_1$", ylabel="$H_2$")
    print(f"{name}: absolute correlation {abs(np.corrcoef(h1[:, 0], h2[:, 0])[0, 1]):.1f} on new points")
fig.suptitle("Simulated points that neither method trained on, coloured by their radius")
plt.show()

# %% [markdown]
# Linear CCA finds nothing. The networks learn the radius, though neither was ever shown it. The line may slope either
# way, as the loss ignores each output's sign. In the next notebook the two views are a microphone and an accelerometer,
# and the hope is that what they share is the birds' voice.

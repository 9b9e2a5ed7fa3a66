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
# # The authors' own models
#
# Kumar et al. released five Keras models and 22 clips of TwoRadioBirds, 11 of them labelled. We load the weights into
# the library's PyTorch networks, which checks our code against theirs and shows the paper's real regime.
#
# **Reads** the release (github.com/madhavlab/2022_icassp_krsumit; no licence stated). Cells that need it are skipped
# where it is absent. **Writes** nothing. **Next:** [06_when_it_helps](06_when_it_helps.ipynb).

# %% tags=["parameters"]
download = False  # fetch the release (77 MB) if it is missing

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from IPython.display import display

from earmark.birds import released
from earmark.birds.models import DCRNN, EMBEDDING_SIZE
from earmark.birds.scoring import Counts, count_mask_matches
from earmark.losses import compute_canonical_correlations
from earmark.training import count_parameters
from earmark_studies import plots
from earmark_studies.birds import figures, results
from earmark_studies.birds.data.tworadiobirds import encode_spectrograms, load_clips
from earmark_studies.birds.dcca.detectors import THRESHOLDS
from earmark_studies.birds.dcca.probe import flatten_frames
from earmark_studies.birds.methods import get_palette
from earmark_studies.downloads import prepare_dataset
from earmark_studies.parameters import check_parameters

check_parameters(globals(), download=bool)
plots.use_style()

# %% [markdown]
# ## Three detectors
#
# They are the DCRNN on the microphone, DCRNN* on the accelerometers, and the b-DCCA encoder with its DCRNN. The first
# two were saved at twice the width of the third. No detector was released for plain DCCA.

# %%
print(f"Parameters at width 16: {count_parameters(DCRNN(width=16)):,}")
print(f"Parameters at width 8, on the embedding: {count_parameters(DCRNN(EMBEDDING_SIZE, width=8)):,}")

# %% tags=["nbval-ignore-output"]
if reason := released.get_unavailable_reason():
    print(f"The released models are skipped: {reason}")
has_release = not reason and prepare_dataset(released.DATASET, download=download)

# %% tags=["nbval-ignore-output"]
if has_release:
    mic, acc, labels = (load_clips("labelled", view) for view in ("mic", "acc", "labels"))
    inputs = {"DCRNN": ("mic", mic), "DCRNN*": ("acc", acc), "b-DCCA": ("bdcca", mic)}
    vocal = labels > 0.5
    probabilities = {method: released.predict(name, clips) for method, (name, clips) in inputs.items()}
    estimates = {method: probability > 0.5 for method, probability in probabilities.items()}
    print(f"{len(mic)} clips; {vocal.sum()} of {vocal.size:,} frames are vocal; by clip:", *vocal.sum(axis=1))

# %% [markdown]
# ## The 11 labelled clips
#
# As in the paper's Fig. 5, each microphone spectrogram has the authors' labels beneath it, then each model's frames
# over 0.5. Most calls cannot be seen in this microphone at all, and the loudest sounds in it are not calls.

# %% tags=["nbval-ignore-output"]
if has_release:
    fig, axes = plt.subplots(8, 3, figsize=(11, 10), height_ratios=(4, 3) * 4, sharex=True)
    for k in range(len(mic)):
        top, bottom = axes[2 * (k // 3) :, k % 3][:2]
        figures.draw_spectrogram(top, mic[k], title=f"Clip {k}")
        figures.draw_lanes(bottom, {"labels": vocal[k]} | {method: frames[k] for method, frames in estimates.items()})
    for ax in axes[-2:, -1]:
        ax.set_axis_off()
    fig.suptitle("Real TwoRadioBirds clips and labels (Kumar et al.), with their released models")
    plt.show()

# %% [markdown]
# ## Their scores
#
# The interval comes from drawing 11 clips with replacement. The best threshold is chosen on these very clips, so its F1
# is an upper bound.


# %%
def score_model(probability):
    clip_counts = [count_mask_matches(*masks) for masks in zip(vocal, probability > 0.5, strict=True)]
    resamples = np.random.default_rng(0).choice(clip_counts, (2000, len(clip_counts)))
    low, high = np.quantile([sum(resample, Counts(0, 0, 0)).f1 for resample in resamples], [0.025, 0.975])
    counts = sum(clip_counts, Counts(0, 0, 0))
    return {
        "precision": counts.precision,
        "recall": counts.recall,
        "F1": counts.f1,
        "95% interval": f"{low:.2f} to {high:.2f}",
        "F1 at the best threshold": max(count_mask_matches(vocal, probability > value).f1 for value in THRESHOLDS),
    }


# %% tags=["nbval-ignore-output"]
if has_release:
    table = pd.DataFrame(map(score_model, probabilities.values()), index=list(probabilities))
    display(table.assign(**{"published F1": results.PUBLISHED.f1}).round(2))

# %% [markdown]
# ## Why 0.20, and not 0.83?
#
# The two baselines come within 0.13 of their published F1. The released b-DCCA does not: it misses most calls, and most
# of its false alarms lie on loud sounds that are not calls (clips 3 and 8). We can rule out two causes. It is not our
# port, as TensorFlow gives the same counts from these files. It is not the threshold, as the best one gives only 0.32.
#
# **The test audio differs.** The release drops silent clips, and copies those with over 200 vocal frames 25 times
# before its random split. So its score is weighted towards long song, which none of these clips holds. On our own data
# such copying raises F1 greatly ([06_when_it_helps](06_when_it_helps.ipynb)). The release's notebook does get nearly
# the published precision and recall, on the whole array that it loads.
#
# **These clips are few.** They last 44 s and come from one recording, on which the models may have trained. Two clips
# hold 70% of the vocal frames.
#
# So the published order, with b-DCCA ahead of the DCRNN, does not appear on these clips. They cannot show whether it
# holds on the full dataset.

# %% [markdown]
# ## The encoders' canonical correlations
#
# Both released encoder pairs run on the 11 unlabelled clips. Pairing each microphone clip with the *wrong*
# accelerometer clip shows what correlation 4,125 frames give without any shared sound.

# %% tags=["nbval-ignore-output"]
if has_release:
    views = {view: load_clips("unlabelled", view) for view in ("mic", "acc")}
    curves = {}
    for method, name in (("DCCA", "dcca"), ("b-DCCA", "bdcca")):
        h1, h2 = (torch.from_numpy(encode_spectrograms(name, view, clips)) for view, clips in views.items())
        for pairing, other in (("same clip", h2), ("wrong clip", h2.roll(1, dims=0))):
            curves[method, pairing] = compute_canonical_correlations(flatten_frames(h1), flatten_frames(other)).numpy()
        constant_count = (flatten_frames(h1).std(dim=0) < 1e-6).sum()
        print(f"{method}: {constant_count} of {EMBEDDING_SIZE} microphone outputs are constant")

# %% tags=["nbval-ignore-output"]
if has_release:
    curves = pd.DataFrame(curves, index=range(1, EMBEDDING_SIZE + 1)).rename_axis(columns=["method", "pairing"])
    points = curves.melt(ignore_index=False).reset_index()
    ax = sns.lineplot(points, x="index", y="value", hue="method", style="pairing", palette=get_palette(points.method))
    ax.set(xlabel="Component", ylabel="Canonical correlation", title="Released encoders on real unlabelled clips")
    display(curves.sum().rename("total correlation").unstack().round(1))

# %% [markdown]
# The released batch norm keeps statistics for each of the 375 frame positions. So an output can depend on the position
# in the clip, which both views share whatever their input. On these clips, wrong pairs correlate about as much as
# right ones, and the same number of components is near 1. A constant output adds nothing.
#
# [Differences from the papers](../../docs/differences.md#kumar-et-al) lists where the paper, its release and our code
# differ.

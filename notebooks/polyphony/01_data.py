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
# # Soundscapes and their polyphony
#
# Abeßer et al. call the number of sound classes in a clip its **polyphony** $y_p$. Their dataset, USM, mixes isolated
# sounds (*stems*) by a fixed recipe, so the polyphony is known. We follow the recipe with other stems.
#
# **Reads** simulated stems and, where they are on this machine, ESC-10 and USM's mixing tables. **Writes** nothing.
# **Next:** [02_train](02_train.ipynb).

# %% tags=["parameters"]
seed = 0
download = False  # fetch the real data (43 MB) if it is missing

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from IPython.display import Audio, display

from earmark import datasets
from earmark.polyphony.features import SAMPLE_RATE, compute_log_mel, compute_mel_power
from earmark.training import SEEDS
from earmark_studies import plots
from earmark_studies.downloads import prepare_dataset
from earmark_studies.parameters import check_parameters
from earmark_studies.polyphony import figures
from earmark_studies.polyphony.data import mixing
from earmark_studies.polyphony.data.catalog import load_stems
from earmark_studies.polyphony.data.mixing import list_classes

check_parameters(globals(), seed=SEEDS, download=bool)
plots.use_style()

# %% [markdown]
# ## The recipe
#
# A mixture has one to three foreground and one to three background stems, all of different classes; polyphony 1 is a
# single stem. Foreground gains are drawn from -6 to 0 dB and background gains from -20 to -8 dB. Waveforms are added,
# never spectrograms, and every item ends at the same peak level.

# %%
plots.draw_diagram(
    ["Stem", "Loudness to\n-12 LUFS", "Crop or place\nwithin 5 s", "Gain", "Sum of\nwaveforms", "Peak to 1"]
)
stems = load_stems("simulated")["train"]
print("Simulated classes:", ", ".join(list_classes(stems)))

# %%
mixture = mixing.draw_mixtures(stems, per_polyphony=1, seed=seed)[3]
track_sum = mixture.render_tracks().sum(axis=0)
print("The stems add up to the mixture:", np.allclose(track_sum, mixture.render_audio(), atol=1e-5))
mixing.describe_mixtures([mixture]).round(1)

# %% tags=["nbval-ignore-output"]
Audio(mixture.render_audio(), rate=SAMPLE_RATE)

# %% [markdown]
# ## The networks' input
#
# The features (Sec. 5.2) are 128 log-mel bands every 20 ms, scaled to [0, 1]. Like the paper's Fig. 1, the figure shows
# a mixture, its stems, and their overlap: each point takes the stems' colours in proportion to their power there.
# A stem's title gives its `level_db`, its power relative to the mixture. Each panel is scaled to its own peak.

# %%
print("Features:", tuple(compute_log_mel(mixture.render_audio()).shape))


# %%
def blend_stem_colours(mixture, colours):
    power = compute_mel_power(mixture.render_tracks()).numpy()
    fractions = power / power.sum(axis=0).clip(1e-20)
    blend = np.einsum("kft,kc->ftc", fractions, colours)
    opacity = compute_log_mel(mixture.render_audio()).numpy()[..., None]
    return (1 - opacity * (1 - blend)).clip(0, 1)


# %%
def draw_overlap(mixture, title):
    colours = np.array(sns.color_palette())[[0, 1, 2, 4]]  # the fourth colour is too like the second
    fig, axes = plt.subplots(2, 3, figsize=(10, 4.6))
    figures.draw_stems(axes.ravel()[:5], mixture)
    figures.draw_mel_image(axes[1, 2], blend_stem_colours(mixture, colours), title="Overlap")
    for ax, colour in zip(axes.ravel()[1:], colours, strict=False):
        ax.title.set(color=colour, weight="bold")
    fig.suptitle(title)


# %%
draw_overlap(mixture, "Polyphony 4: simulated stems")

# %% [markdown]
# A stem shows in the mixture only where it is the strongest. Sparse sounds keep such regions; a quiet, noisy stem under
# a louder one may keep none.
#
# The recorded results use real stems from ESC-10. The next cells need that data, and are skipped without it.

# %% tags=["nbval-ignore-output"]
if has_real_data := prepare_dataset("esc10", download=download):
    real_mixture = mixing.draw_mixtures(load_stems("esc10")["train"], per_polyphony=1, seed=seed)[3]
    draw_overlap(real_mixture, "Polyphony 4: real stems from ESC-10 (Piczak, CC BY 3.0)")

# %% tags=["nbval-ignore-output", "real-audio"]
if has_real_data:
    display(Audio(real_mixture.render_audio(), rate=SAMPLE_RATE))

# %% [markdown]
# ## Ours beside USM
#
# USM publishes its mixing tables, with a row for each stem of each mixture. We draw as many as our test set has.

# %%
mixtures = mixing.draw_mixtures(stems, per_polyphony=200, seed=seed)
rows = [(item, part.foreground, part.gain_db) for item, mixture in enumerate(mixtures) for part in mixture.parts]
tables = {"ours": pd.DataFrame(rows, columns=["item", "foreground", "gain_db"])}
tables["ours"].groupby("foreground").gain_db.agg(["count", "min", "mean", "max"]).round(1)

# %% tags=["nbval-ignore-output"]
if prepare_dataset("usm-metadata", download=download):
    usm = pd.read_csv(datasets.get_data_directory() / "usm-metadata/usm_eval.csv", sep=";")
    tables["USM (published tables)"] = usm.rename(columns={"usm_id": "item", "mix_coeff_db": "gain_db"})

# %%
stem_rows = pd.concat(tables, names=["mixtures", None]).reset_index("mixtures").reset_index(drop=True)
polyphony = stem_rows.groupby(["mixtures", "item"], sort=False).size().rename("polyphony").reset_index()
fig, (left, right) = plt.subplots(1, 2, figsize=(10, 3))
style = {"hue": "mixtures", "stat": "percent", "common_norm": False}
sns.histplot(stem_rows, x="gain_db", bins=range(-20, 1), element="step", legend=False, ax=left, **style)
sns.histplot(polyphony, x="polyphony", discrete=True, multiple="dodge", shrink=0.8, ax=right, **style)
left.set(xlabel="Gain (dB)", ylabel="Stems (%)", title="Levels")
right.set(xlabel="Polyphony", ylabel="Mixtures (%)", title="Balance")
sns.move_legend(right, "upper left", bbox_to_anchor=(1, 1))

# %% [markdown]
# The gains fill the same two ranges; ours has more foreground, as its single stems count as that. USM draws the numbers
# of foreground and background stems independently, so polyphony 4 is its commonest, and it takes polyphony 1 from the
# stems. That is why the paper scores with *balanced* accuracy. Our sets hold every polyphony equally often.

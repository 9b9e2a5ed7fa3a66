# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: title,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
#   title: Listening test
# ---

# %% [markdown] tags=["experimenter"]
# # Take the listening test
#
# How many kinds of sound can you hear at once? The paper's listeners counted 31% of the clips right, where guessing
# gives 17% (Sec. 4). Run all the cells to take their test, in about five minutes. **Take it before the other counting
# notebooks**, which show its answers. To test other people, see [running a study](../../docs/listening.md).
#
# **Reads** the sounds of `dataset`, fetched if need be, and the runs under `run_dir`. **Writes** a file for each
# participant under `answers_dir`, from sign-in on. **Next:** [07_listeners](07_listeners.ipynb).

# %% tags=["parameters"]
dataset = ""  # simulated, esc10 or usm-stimuli; empty: EARMARK_LISTEN_DATASET, or else simulated
answers_dir = ""  # empty: EARMARK_ANSWERS, or else answers/ in the repository
run_dir = ""  # the machines to compare with; empty: the recorded runs, which cover esc10
per_polyphony = 15  # items in the whole study; usm-stimuli always has 5
participants = 24
per_participant = 15
seed = 0

# %%
import os

from earmark.training import SEEDS
from earmark_studies import plots
from earmark_studies.parameters import check_parameters
from earmark_studies.polyphony.listening.answers import Study
from earmark_studies.polyphony.listening.page import ListeningTest
from earmark_studies.polyphony.listening.stimuli import load_stimuli
from earmark_studies.polyphony.results import load_results
from earmark_studies.runs import find_repository_root, get_recorded_directory

# %%
sizes = dict.fromkeys(["per_polyphony", "participants", "per_participant"], range(1, 1001))
check_parameters(globals(), dataset=str, answers_dir=str, run_dir=str, seed=SEEDS, **sizes)
plots.use_style()
# Voilà takes no parameters, so `make listen` passes these two through the environment.
dataset = dataset or os.environ.get("EARMARK_LISTEN_DATASET") or "simulated"
answers_directory = answers_dir or os.environ.get("EARMARK_ANSWERS") or find_repository_root() / "answers"

# %% [markdown] tags=["experimenter"]
# ## The sounds
#
# Each clip mixes 1 to 6 sound classes. Set `dataset = "esc10"` above to hear real sounds, and to see the networks'
# scores on your clips at the end. `"usm-stimuli"` plays the paper's own clips, without training examples.

# %%
study = Study(dataset, per_polyphony, participants, per_participant, seed)
stimuli = load_stimuli(study)
results = load_results(run_dir or get_recorded_directory("polyphony/esc10"))

# %% [markdown] tags=["experimenter"]
# ## The test
#
# Count classes, not events: a dog that barks three times is one class. Clips come with no picture, then with the
# waveform, then with the mel spectrogram, to see if a picture helps (Sec. 4.4). Binder deletes its files when you
# leave, so there, download your answers from the last screen.

# %%
ListeningTest(study, stimuli, answers_directory, results)

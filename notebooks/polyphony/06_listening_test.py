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

# %% [markdown] tags=["experimenter"]
# # Take the listening test
#
# The paper asked people to count the sound classes in short clips (Sec. 4). Run all the cells and take the same test
# at the end of this page, in about five minutes. Take it before you read the other notebooks: they show test items
# with their answers. To test other people, `make listen` serves the test alone; see
# [running a study](../../docs/listening.md).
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

from earmark_studies import plots
from earmark_studies.parameters import SEEDS, check_parameters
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
# The clips are the first mixtures of the test split, which the machines are scored on too. The training examples come
# from the training split (Sec. 4.3). With `esc10` the sounds are real, and the score is compared with the recorded
# runs. `usm-stimuli` are the paper's own public clips, which come without training examples.

# %%
study = Study(dataset, per_polyphony, participants, per_participant, seed)
stimuli = load_stimuli(study)
results = load_results(run_dir or get_recorded_directory("polyphony/esc10"))

# %% [markdown] tags=["experimenter"]
# ## The test
#
# The first third of the clips comes with no picture, the second with the waveform and the last with the mel
# spectrogram (Sec. 4.4). A clip must play before it can be answered, and each answer is saved at once. If the kernel
# stops, the page says so: run the notebook again and sign in with the same code.

# %%
ListeningTest(study, stimuli, answers_directory, results)

"""The recorded runs under notebooks/results."""

import pandas as pd
import pytest

from earmark.io.files import compute_file_checksum
from earmark.model_io import read_metadata
from earmark.polyphony.loading import load_counter
from earmark.runs import find_runs
from earmark_studies.birds import results as birds
from earmark_studies.birds.experiments import PRETRAINED_WEIGHTS
from earmark_studies.birds.results import SCENE_COLUMNS, load_cells
from earmark_studies.polyphony.results import load_results
from earmark_studies.polyphony.tables import load_shipped_run
from earmark_studies.runs import get_recorded_directory


def test_the_recorded_runs_are_small():
    assert (
        sum(path.stat().st_size for path in get_recorded_directory("").rglob("*") if path.suffix in (".csv", ".json"))
        < 30e6
    )


def test_the_recorded_bird_table_follows_from_its_counts_and_meets_its_floor():
    runs = birds.load_runs(get_recorded_directory("birds/finch-pairs"))
    counts, table = runs.read_table("counts", "condition", "seed"), runs.read_table("table")
    pd.testing.assert_frame_equal(birds.compute_frame_scores(counts)[list(table)], table, atol=1e-5)
    seed_counts = table.groupby(["method", "condition"]).size()
    assert len(seed_counts) == 12 * 3 and (seed_counts.drop("earmark-zero-shot") == 3).all()
    assert not birds.find_constant_predictors(counts)
    assert table.query("method == 'DCRNN' and condition == 'clean'").f1.mean() >= 0.83


@pytest.mark.parametrize("directory", ["birds/finch-pairs", "studies/scarce-labels"])
def test_the_recorded_detectors_start_from_weights_that_never_met_finch_pairs(directory):
    assert "finch-pairs" not in read_metadata(PRETRAINED_WEIGHTS)["training"]["checksums"]
    hashes = {
        run["settings"]["initial_weights"]
        for run in find_runs(get_recorded_directory(directory), "birds").values()
        if run["parameters"]["methods"].startswith("earmark") and run["parameters"]["methods"] != "earmark-scratch"
    }
    assert hashes == {compute_file_checksum(PRETRAINED_WEIGHTS)}


def test_the_recorded_scarce_label_grid_is_complete():
    seed_counts = birds.load_scarce_label_scores().groupby(["method", "labelled_percent"]).seed.nunique()
    assert seed_counts.tolist() == [3] * (6 * 4)


def test_the_recorded_probe_table_holds_the_tables_of_its_cells():
    directory = get_recorded_directory("studies/balancing")
    expected = load_cells(directory).read_table("table").sort_values(SCENE_COLUMNS, kind="stable", ignore_index=True)
    pd.testing.assert_frame_equal(pd.read_csv(directory / "probe.csv"), expected)
    assert expected.groupby([*SCENE_COLUMNS, "method"]).seed.nunique().tolist() == [8] * (8 * 5)


@pytest.mark.parametrize(("weights", "dataset"), [("esc50", "esc50-unseen-field"), ("esc10", "esc10-field")])
def test_the_shipped_counters_have_the_recorded_calibrations(weights, dataset):
    expected = load_shipped_run(dataset).tables["validation"].loc[0, ["scale", "tilt"]].tolist()
    assert load_counter(weights=weights).model.calibration.tolist() == pytest.approx(expected, abs=1e-3)


def test_the_recorded_counting_table_follows_from_its_predictions_and_meets_its_floors():
    results = load_results(get_recorded_directory("polyphony/esc10"))
    ours, stored = (
        t.set_index(["method", "seed"]).sort_index()
        for t in (results.compute_scores(), results.runs.read_table("table"))
    )
    pd.testing.assert_frame_equal(ours, stored, atol=1e-5)
    assert ours.explicit_accuracy["EffNetIN"].mean() >= 0.36
    assert ours["map"][["YoloTF", "YoloT"]].min() >= results.get_first_run("YoloT").active.mean(axis=None) + 0.1
    assert all(run.stems.equals(results.get_first_run("VGG").stems) for run in results.predictions)
    assert all(results.count_seeds(method) >= (2 if method.startswith("Yolo") else 3) for method in results.methods)


def test_the_long_counting_baseline_has_the_examples_and_the_test_mixtures_of_earmark():
    (baseline,) = load_results(get_recorded_directory("studies/equal-examples-counting")).predictions
    earmark = load_results(get_recorded_directory("polyphony/esc10")).get_first_run("earmark")
    assert baseline.tables["network"].mixtures_seen.item() == earmark.tables["network"].mixtures_seen.item()
    assert baseline.stems.equals(earmark.stems)

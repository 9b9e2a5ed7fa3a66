import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

from earmark_studies.polyphony import tables
from earmark_studies.polyphony.results import load_results
from earmark_studies.runs import get_recorded_directory


def draw_resamples(mean, seed):
    return pd.Series(np.r_[mean, np.random.default_rng(seed).normal(mean, 0.01, 400)])


@pytest.mark.parametrize(
    ("means", "expected"),
    [
        ((0.5, 0.4), "holds"),
        ((0.4, 0.5), "does not hold"),
        ((0.41, 0.4), "no clear difference"),
        ((0.6, 0.41, 0.4), "no clear difference"),
        ((0.6, 0.4, 0.5), "does not hold"),
        ((0.6, np.nan), "not run"),
    ],
)
def test_an_order_holds_only_if_every_interval_excludes_zero(means, expected):
    assert tables.decide_order(*(draw_resamples(mean, seed) for seed, mean in enumerate(means)))[0] == expected


@pytest.mark.slow
def test_the_first_resample_is_the_mean_of_the_stored_tables():
    runs = load_results(get_recorded_directory("polyphony/esc10")).get_runs("EffNetIN")
    expected = pd.concat([run.tables["table"] for run in runs]).drop(columns=["method", "seed"]).mean()
    scores = tables.resample_scores(runs).loc[0]
    np.testing.assert_allclose(scores[expected.index], expected, atol=1e-5)
    harmonic = ["baby cry", "rooster"]
    precisions = [average_precision_score(run.active[harmonic], run.tags[harmonic]) for run in runs]
    assert scores["harmonic"] == pytest.approx(np.mean(precisions))


def test_each_implicit_column_applies_one_rule_to_every_method():
    table = tables.build_method_table("esc50")
    for run in load_results(get_recorded_directory("polyphony/esc50")).predictions:
        tuned = run.tables["validation"].get("threshold", run.tables["network"].threshold)[0]
        for column, threshold in {"implicit at 0.5": 0.5, "implicit, tuned": tuned}.items():
            is_right = (run.tags > threshold).sum(axis=1) == run.stems.groupby("item").size()
            assert table.loc[run.method, column] == pytest.approx(is_right.mean())


def test_names_are_scored_against_the_classes_that_have_one(monkeypatch):
    rows = [
        ("Mixtures of ESC-50", 3, ["dogs", "noise", "rain"], ["dogs", "siren"]),
        ("Mixtures of ESC-50", 3, ["birds"], ["birds"]),
        ("Clips", np.nan, ["noise", "dogs"], ["dogs"]),
        ("Clips", np.nan, ["rain", "dogs"], ["dogs"]),
        ("Clips", np.nan, ["rain"], []),
        ("Clips", np.nan, ["noise"], []),
    ]
    outputs = pd.DataFrame(rows, columns=["test", "truth", "classes", "expected"])
    monkeypatch.setattr(tables, "load_shipped_outputs", lambda weights: outputs)
    assert tables.build_mixture_name_table().loc[3].tolist() == pytest.approx([2 / 3, 2 / 3])
    assert tables.build_first_name_table().loc["Clips"].tolist() == [4, 0.25, 0.5, 0.25, 0.5]


def test_small_p_is_not_printed_as_zero_and_only_an_empty_note_is_dropped():
    tests = pd.DataFrame({"r": [0.123, 0.5], "p": [1e-9, 0.0349], "note": ""})
    assert tables.format_tests(tests).to_dict("list") == {"r": [0.12, 0.5], "p": ["< 0.001", "0.035"]}
    assert "note" in tables.format_tests(tests.assign(note=["", "too few"]))

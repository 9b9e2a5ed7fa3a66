from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

from earmark_studies.polyphony import errors
from earmark_studies.polyphony.errors import build_category_table
from earmark_studies.polyphony.listening import analysis
from earmark_studies.polyphony.listening.analysis import Listeners
from earmark_studies.polyphony.listening.answers import AGE_GROUPS, NO_AGE, Study
from earmark_studies.polyphony.listening.page import format_score_html
from earmark_studies.polyphony.results import load_results
from earmark_studies.runs import get_recorded_directory
from notebook_runner import run_in_process


@pytest.fixture(scope="module")
def results():
    return load_results(get_recorded_directory("polyphony/esc10"))


@pytest.fixture(scope="module")
def simulate_listeners(results):
    run = results.get_first_run("VGG")
    return lambda probability, **sizes: analysis.simulate_listeners(Study("esc10", **sizes), run, probability)


def compute_p_values(listeners):
    return {**listeners.compute_background_correlations().p, "view": listeners.compute_view_anova()["p"]}


EFFECTS = {
    "view": lambda record, view, label: 0.98 if view == "mel" else 0.6,
    "age group": lambda record, view, label: 1 - 0.12 * AGE_GROUPS.index(record.age_group),
    "training time": lambda record, view, label: 0.5 + record.training_s["stems"] / 1200,
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_an_injected_effect_is_detected_and_no_other(simulate_listeners, effect):
    p_values = compute_p_values(simulate_listeners(EFFECTS[effect]))
    assert p_values.pop(effect) < 0.001
    assert min(p_values.values()) > 0.01


def test_effects_have_their_direction_and_the_papers_degrees_of_freedom(simulate_listeners):
    assert simulate_listeners(EFFECTS["age group"]).compute_background_correlations().r["age group"] < -0.7
    assert simulate_listeners(EFFECTS["training time"]).compute_background_correlations().r["training time"] > 0.7
    listeners = simulate_listeners(EFFECTS["view"])
    assert listeners.compute_view_accuracy().mean().idxmax() == "mel"
    assert listeners.compute_view_anova()["df"] == "2, 69"


@pytest.mark.slow
def test_without_an_effect_few_tests_are_significant(simulate_listeners):
    p_values = [list(compute_p_values(simulate_listeners(lambda *_: 0.8, seed=seed)).values()) for seed in range(15)]
    assert (np.array(p_values) < 0.05).sum(axis=0).max() <= 3  # over 3 of 15 has probability 0.005


def test_an_injected_class_effect_is_detected(simulate_listeners, results):
    category = build_category_table(results.get_first_run("VGG").tags.columns).category
    hard = simulate_listeners(lambda record, view, label: 0.2 if category[label] == "noisy" else 1)
    r = errors.compute_error_correlations(hard.answers, hard.active, category).r
    assert r.idxmax() == "noisy classes"
    for listeners, has_effect in ((hard, True), (simulate_listeners(lambda *_: 0.8), False)):
        per_class = errors.compute_class_errors(listeners.answers, listeners.active)["mean"]
        assert (errors.compare_sparse_with_noisy(per_class, category)["p"] < 0.05) == has_effect


@pytest.mark.parametrize("sample_count", [4, 15, 90])
def test_partial_pearson_matches_the_recursive_formula(sample_count):
    rng = np.random.default_rng(0)
    x, y, control = rng.normal(size=(3, 3)) @ rng.normal(loc=2, size=(3, sample_count))
    (_, r_xy, r_xc), (_, _, r_yc), _ = np.corrcoef([x, y, control])
    expected_r = (r_xy - r_xc * r_yc) / np.sqrt((1 - r_xc**2) * (1 - r_yc**2))
    t = expected_r * np.sqrt((sample_count - 3) / (1 - expected_r**2))
    expected_p = 2 * stats.t.sf(abs(t), sample_count - 3)
    result = analysis.compute_partial_pearson(x, y, control)
    assert (result["r"], result["p"]) == pytest.approx((expected_r, expected_p), rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("x", "control", "note"),
    [([1, 3, 2], [1, 2, 4], "too few"), ([0] * 5, range(5), "varies only"), ([1, 3, 5, 7, 9], range(5), "varies only")],
)
def test_an_undefined_partial_correlation_has_a_note(x, control, note):
    result = analysis.compute_partial_pearson(x, [2, 0, 5, 1, 1][: len(x)], control)
    assert np.isnan(result["r"]) and note in result["note"]


def test_partial_correlations_separate_a_category_effect_from_polyphony(simulate_listeners, results):
    category = build_category_table(results.get_first_run("VGG").tags.columns).category
    uniform = simulate_listeners(lambda *_: 0.8)
    assert errors.compute_error_correlations(uniform.answers, uniform.active, category).p.max() < 0.01
    assert analysis.compute_partial_correlations(uniform.summarize_files(category)).p.min() > 0.05
    biased = simulate_listeners(lambda record, view, label: 0.6 if category[label] == "noisy" else 0.9)
    partial = analysis.compute_partial_correlations(biased.summarize_files(category))
    assert partial.query("r > 0 and p < 0.001").index.tolist() == ["noisy classes"]


@pytest.mark.slow
def test_a_figure_title_counts_only_the_participants_drawn(simulate_listeners, tmp_path, monkeypatch):
    *finished, last = simulate_listeners(lambda *_: 0.8, participants=4).records
    for record in (*finished, replace(last, answers=last.answers[:2])):
        (tmp_path / record.file_name).write_text(record.to_json())
    titles = []
    monkeypatch.setattr(plt, "show", lambda: titles.append(plt.gcf().get_suptitle()))
    run_in_process("polyphony/07_listeners", answers_dir=tmp_path, stop_at="## Which sounds")
    answers_title, participants_title = titles
    assert "(n = 4)" in answers_title and "(n = 3)" in participants_title


def test_too_few_answers_are_reported(simulate_listeners):
    first, second, third, *_ = simulate_listeners(lambda *_: 0.8).records
    unfinished = replace(second, answers=second.answers[:1])
    for records in ([unfinished], [first], [first, unfinished]):
        assert Listeners(records).compute_background_correlations().note.str.startswith("too few").all()
        assert Listeners(records).compute_view_anova()["note"].startswith("too few")
    assert Listeners(
        [first, second, replace(third, age_group=NO_AGE)]
    ).compute_background_correlations().n.tolist() == [2, 3]
    with pytest.raises(ValueError, match="Too few"):
        Listeners([replace(first, answers=[])])


def test_machines_are_scored_on_the_presented_items(simulate_listeners, results):
    (record,) = simulate_listeners(lambda *_: 1, participants=1).records
    machine = results.get_first_run("VGG").get_answers("explicit").loc[[answer.item for answer in record.answers]]
    expected = (machine.estimate == machine.truth).groupby(machine.truth).mean().mean()
    assert Listeners([record]).compute_machine_accuracy(results).loc["VGG", "explicit"] == pytest.approx(expected)
    page = format_score_html(record, results)
    assert f"VGG, explicit count, on your clips</td><td>{expected:.2f}" in page
    assert "You</td><td>1.00" in page and "0.31" in page


def test_machines_are_omitted_on_other_data_or_other_items(simulate_listeners, results):
    (record,) = simulate_listeners(lambda *_: 1, participants=1).records
    other_item = replace(record.answers[0], stems={"rain": "another stem"})
    for other in (replace(record, study=Study("simulated")), replace(record, answers=[other_item])):
        assert Listeners([other]).compute_machine_accuracy(results).empty
        assert "run covers these clips" in format_score_html(other, results)


def test_simulated_answers_give_no_humans_row(simulate_listeners, results):
    listeners = simulate_listeners(lambda *_: 1, participants=2)
    assert "simulated" in listeners.format_caption()
    with pytest.raises(ValueError, match="no Humans row"):
        listeners.format_table1(results)
    unmarked = Listeners([replace(record, simulated=False) for record in listeners.records])
    assert unmarked.format_table1(results).implicit.to_dict().keys() == {*results.methods, "Humans"}
    assert unmarked.format_table1(results).loc["Humans", "implicit"] == 1

import pandas as pd
import pytest

from earmark.runs import RunWriter
from earmark_studies.runs import open_runs


def save_run(directory, *, steps=1, checksum="1", **changes):
    parameters = {"dataset": "simulated", "budget": "quick", "seed": 0} | changes
    writer = RunWriter(directory, "birds", parameters, {"steps": steps}, lambda: {"files": checksum})
    writer.save({"table": pd.DataFrame({"f1": [0.5]})}, {}, device="cpu")


def test_runs_of_one_kind_are_pooled(tmp_path):
    save_run(tmp_path / "first")
    save_run(tmp_path / "second", seed=1, method="other", steps=2)
    runs = open_runs(tmp_path, "birds")
    assert runs.read_table("table", "seed").to_dict("list") == {"f1": [0.5, 0.5], "seed": [0, 1]}
    assert runs.caption == "simulated data, quick budget"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"budget": "standard"}, "budget is 'quick'"),
        ({"steps": 2}, "steps is 1, not 2"),
        ({"checksum": "2"}, "the checksums"),
    ],
)
def test_unlike_runs_are_not_pooled(tmp_path, change, message):
    save_run(tmp_path / "first")
    save_run(tmp_path / "second", seed=1, **change)
    with pytest.raises(ValueError, match=f"first and .*second cannot be pooled: {message}"):
        open_runs(tmp_path, "birds")

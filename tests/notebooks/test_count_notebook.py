import numpy as np
import pandas as pd
import pytest
import soundfile

from earmark.polyphony import count
from notebook_runner import run_in_process


@pytest.mark.slow
def test_unreadable_file_fails_the_run_after_the_others_finish(tmp_path):
    (tmp_path / "in/day 2").mkdir(parents=True)
    (tmp_path / "in/bad.wav").write_text("words")
    names = ["$x_^$ <b>.wav", "day 2/$x_^$ <b>.wav"]
    for name in names:
        soundfile.write(tmp_path / "in" / name, np.random.default_rng(0).normal(0, 0.1, 24_000), 8000)
    with pytest.raises(ValueError, match=r"(?s)1 of the files failed.*bad\.wav is not audio"):
        run_in_process("polyphony/09_count", path=tmp_path / "in", output_dir=tmp_path / "out")
    assert len(list((tmp_path / "out").rglob("*.counts.csv"))) == 2
    for name in names:
        assert pd.read_csv(tmp_path / "out" / f"{name}.counts.csv").end_s.tolist() == [3]


@pytest.mark.slow
def test_the_summary_has_the_mean_expected_count_and_each_names_share_of_time(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 5 * 16_000)
    soundfile.write(tmp_path / "x.wav", np.r_[noise, 0 * noise, noise[:32_000]], 16_000)
    options = {"threshold": 0, "classes": "dogs"}
    summary = run_in_process("polyphony/09_count", path=tmp_path / "x.wav", output_dir=tmp_path, **options)["summary"]
    expected = {
        "duration_s": 12,
        "expected_polyphony": count(tmp_path / "x.wav").expected_polyphony.mean(),
        "dogs": 7 / 12,
    }
    assert summary.loc["x.wav"].to_dict() == pytest.approx(expected)

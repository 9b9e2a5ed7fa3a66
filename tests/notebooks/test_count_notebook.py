import numpy as np
import pandas as pd
import pytest
import soundfile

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

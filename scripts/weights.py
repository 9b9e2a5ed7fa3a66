"""`make weights`: train the weights that come with the project, and store them in half precision."""

import sys
from pathlib import Path
from typing import Any

from earmark.model_io import SHIPPED_WEIGHTS, read_metadata, read_weights, write_weights
from earmark_studies.birds.experiments import PRETRAINED_WEIGHTS
from earmark_studies.jobs import Job, execute_notebook, find_pending_jobs, get_notebook_path


def train_network(notebook: str, file_name: str, **parameters: Any) -> Path:
    """Run a training notebook at the standard budget unless its run is finished, and return its weights file."""
    job = Job(notebook, parameters | {"budget": "standard"}, Path(sys.argv[1]))
    if find_pending_jobs([job]):
        report_path = job.output_dir / f"{parameters['dataset']}.ipynb"
        execute_notebook(get_notebook_path(notebook), report_path, job.notebook_parameters, sys.stderr)
    return job.output_dir / job.create_experiment().run_name / f"{file_name}.safetensors"


def export_weights(source: Path, destination: Path, calibration_source: Path | None = None) -> None:
    """Copy a weights file in half precision, optionally with another counter's calibration."""
    weights = read_weights(source)
    if calibration_source:
        weights["calibration"] = read_weights(calibration_source)["calibration"]
    halved = {key: value.half() if value.is_floating_point() else value for key, value in weights.items()}
    write_weights(halved, destination, read_metadata(source))


if __name__ == "__main__":
    DETECTOR = ("batch/train_detector", "earmark-fold1")
    export_weights(train_network(*DETECTOR, dataset="everything"), SHIPPED_WEIGHTS / "detector.safetensors")
    export_weights(train_network(*DETECTOR, dataset="pretraining", steps=3000, second_stage=False), PRETRAINED_WEIGHTS)

    COUNTER = ("polyphony/08_beyond", "explicit")
    export_weights(train_network(*COUNTER, dataset="esc10"), SHIPPED_WEIGHTS / "counter-esc10.safetensors")
    # Users' sounds are mostly of other classes, so the calibration is that for unseen ones.
    unseen_path = train_network(*COUNTER, dataset="esc50-unseen")
    export_weights(train_network(*COUNTER, dataset="esc50"), SHIPPED_WEIGHTS / "counter-esc50.safetensors", unseen_path)

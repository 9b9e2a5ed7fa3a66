"""`make reproduce`: train what is missing, then print both Table 1s."""

import sys
import time
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from earmark.validation import check_choice
from earmark_studies.birds import results as bird_results
from earmark_studies.birds.data.corpora import CONDITIONS
from earmark_studies.jobs import Job, execute_job, find_pending_jobs, get_notebook_path
from earmark_studies.parameters import BUDGETS, SEEDS
from earmark_studies.polyphony.results import load_results

USAGE = 'Usage: reproduce.py DATA BUDGET OUT SEEDS PANN, such as: reproduce.py simulated quick runs "0 1" ""'
BIRD_DATASETS = {"simulated": "simulated", "real": "finch-pairs"}
POLYPHONY_DATASETS = {"simulated": "simulated", "real": "esc10"}
LONGEST_FIRST = ["polyphony/02_train", "birds/03_dcca_vs_bdcca", "birds/07_beyond", "polyphony/08_beyond"]
PARALLEL_MEMORY_BYTES = 7 * 10**9  # for two notebooks at once


def reproduce(data: str, budget: str, output_root: Path, seeds: list[int], pann_weights: str) -> None:
    """Run the pending training notebooks and the two table notebooks, and print the tables."""
    bird_directory = output_root / "birds" / f"{BIRD_DATASETS[data]}-{budget}"
    polyphony_directory = output_root / "polyphony" / f"{POLYPHONY_DATASETS[data]}-{budget}"
    report_directory = output_root / "report" / f"{data}-{budget}"

    jobs = []
    for seed in seeds:
        # The simulated microphone is already noisy; the real one is clean, and gets noise added.
        for condition in CONDITIONS if data == "real" else ["clean"]:
            parameters = {"dataset": BIRD_DATASETS[data], "budget": budget, "condition": condition, "seed": seed}
            jobs.append(Job("birds/03_dcca_vs_bdcca", parameters, bird_directory))
            jobs.append(Job("birds/07_beyond", parameters, bird_directory))
        parameters = {"dataset": POLYPHONY_DATASETS[data], "budget": budget, "seed": seed}
        jobs.append(Job("polyphony/02_train", parameters | {"pann_weights": pann_weights}, polyphony_directory))
        jobs.append(Job("polyphony/08_beyond", parameters, polyphony_directory))
    try:
        pending_jobs = find_pending_jobs(jobs)
    except FileExistsError as error:
        sys.exit(f"{error}\nWith make, OUT=<directory> selects another output directory.")
    pending_jobs.sort(key=lambda job: LONGEST_FIRST.index(job.notebook))
    print(f"{len(pending_jobs)} of {len(jobs)} training notebooks need to run", flush=True)
    training = {get_label(job): (job.notebook, job.notebook_parameters) for job in pending_jobs}
    run_notebooks(training, report_directory, count_workers(budget))

    directories = {"birds/04_table": bird_directory, "polyphony/03_table": polyphony_directory}
    analyses = {notebook: (notebook, {"run_dir": str(directory)}) for notebook, directory in directories.items()}
    run_notebooks(analyses, report_directory, count_workers(budget))
    print_tables(bird_directory, polyphony_directory)
    print(f"\nThe executed notebooks, with every figure, are in {report_directory}")


def count_workers(budget: str) -> int:
    """Return how many notebooks run at once. A `paper` run has the GPU to itself."""
    return 2 if CPU_COUNT >= 2 and MEMORY_LIMIT >= PARALLEL_MEMORY_BYTES and budget != "paper" else 1


def get_label(job: Job) -> str:
    """Return the name of a job in messages and in the report directory."""
    condition = f"-{job.parameters['condition']}" if "condition" in job.parameters else ""
    return f"{job.notebook}{condition}-seed{job.parameters['seed']}"


def run_notebooks(calls: dict[str, tuple[str, dict[str, Any]]], report_directory: Path, worker_count: int) -> None:
    """Run each label's notebook with its parameters. If any fails, exit after the others have finished."""
    # Results depend on the thread count, so it does not vary with the number of pending jobs.
    thread_count = CPU_COUNT // worker_count

    def run_notebook(label: str) -> tuple[str, str, float]:
        notebook, parameters = calls[label]
        start_time = time.monotonic()
        error = execute_job(get_notebook_path(notebook), report_directory / f"{label}.ipynb", parameters, thread_count)
        return label, error, time.monotonic() - start_time

    failure_count = 0
    with ThreadPool(worker_count) as pool:  # unlike an executor, it does not wait for its threads after Ctrl-C
        for label, error, duration_s in pool.imap_unordered(run_notebook, calls):
            failure_count += bool(error)
            print(f"{label} failed: {error}" if error else f"{label} finished in {duration_s:.0f} s", flush=True)
    if failure_count:
        sys.exit(f"{failure_count} of the notebooks failed. The executed copies are in {report_directory}")


def print_tables(bird_directory: Path, polyphony_directory: Path) -> None:
    """Print both Table 1s, with notes on constant predictors and on methods that were not run."""
    bird_runs = bird_results.load_runs(bird_directory)
    print(f"\nKumar et al., Table 1: {bird_runs.caption}")
    print(bird_results.format_table1(bird_runs).to_string())
    print(bird_results.describe_budget(bird_runs))
    print(*bird_results.find_constant_predictors(bird_runs.read_table("counts", "condition", "seed")), sep="\n")

    counting_results = load_results(polyphony_directory)
    print(f"\nAbeßer et al., Table 1: {counting_results.runs.caption}")
    print(counting_results.format_table1().to_string())
    for method, row in counting_results.list_missing_runs().iterrows():
        print(f"{method}: not run, as {row.reason}. To fill the row:\n  {row.command}")


def parse_seeds(text: str) -> list[int]:
    """Parse seeds separated by spaces, without duplicates."""
    words = text.split()
    if not words or not all(word.isdecimal() and int(word) in SEEDS for word in words):
        raise ValueError(f"SEEDS must be integers from 0 to {SEEDS[-1]}, separated by spaces, not {text!r}")
    return list(dict.fromkeys(map(int, words)))


def main(arguments: list[str]) -> None:
    """Validate the command line, then reproduce the tables."""
    if len(arguments) != 5:
        sys.exit(USAGE)
    data, budget, output_root, seed_text, pann_weights = arguments
    try:
        check_choice("DATA", data, BIRD_DATASETS)
        check_choice("BUDGET", budget, BUDGETS)
        seeds = parse_seeds(seed_text)
    except ValueError as error:
        sys.exit(str(error))
    if pann_weights not in ("", "download") and not Path(pann_weights).expanduser().is_file():
        sys.exit(f"PANN must be 'download' or a file, and there is no file {pann_weights}")
    reproduce(data, budget, Path(output_root).expanduser(), seeds, pann_weights)


if __name__ == "__main__":
    main(sys.argv[1:])

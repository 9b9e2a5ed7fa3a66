"""Checks of a notebook's parameters cell, as papermill only warns about a mistyped name; and `Experiment`."""

import ast
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from earmark import datasets
from earmark.io.files import compute_directory_checksum
from earmark.runs import Checksums, RunWriter, get_dataset_name
from earmark.training import DEVICES, SEEDS
from earmark.validation import check_choice
from earmark_studies.downloads import Archive
from earmark_studies.runs import get_output_root

BUDGETS = ("quick", "standard", "paper")
# These say where and whether to write, so they are not part of a run's identity.
EXECUTION_PARAMETERS = ("output_dir", "overwrite", "device")

type Rule = type | Collection[Any]  # a parameter's type, or its valid values


class DataSource(Protocol):
    """The part of a study's `Dataset` row that says where its files come from."""

    @property
    def downloads(self) -> Sequence[str]: ...

    @property
    def archive(self) -> Archive | None: ...


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The validated parameters of a training notebook, and the run that they describe.

    Each training notebook has a subclass, whose fields and defaults are those of its parameters cell.
    """

    notebook: ClassVar[str]
    study: ClassVar[str]

    dataset: str = "simulated"
    budget: str = "quick"
    device: str = "auto"
    output_dir: str = ""
    overwrite: bool = False

    def __post_init__(self) -> None:
        check_values(vars(self), {field.name: type(field.default) for field in fields(self)})
        common_rules: dict[str, Rule] = {"budget": BUDGETS, "device": DEVICES, "seed": SEEDS}
        check_values(vars(self), common_rules | self.list_rules())

    @classmethod
    def from_namespace(cls, namespace: Mapping[str, Any]) -> Self:
        """Validate the parameters in a notebook's `globals()`."""
        names = [field.name for field in fields(cls)]
        _check_injected_names(namespace, names)
        return cls(**{name: namespace[name] for name in names})

    def list_rules(self) -> dict[str, Rule]:
        """Return the valid values of the fields for which not every value of their type is valid."""
        raise NotImplementedError

    @property
    def run_name(self) -> str:
        raise NotImplementedError

    @property
    def settings(self) -> dict[str, Any]:
        """The sizes that the result depends on. A change makes finished runs conflict."""
        raise NotImplementedError

    @property
    def source(self) -> DataSource | None:
        """The dataset's row in its study's table; None for a user's directory."""
        raise NotImplementedError

    @property
    def stored_parameters(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in EXECUTION_PARAMETERS}

    @property
    def default_output_name(self) -> str:
        return f"{get_dataset_name(self.dataset)}-{self.budget}"

    @property
    def output_directory(self) -> Path:
        return Path(self.output_dir or get_output_root() / self.study / self.default_output_name).expanduser()

    def create_writer(self, checksum_cache: dict[str, Any] | None = None) -> RunWriter:
        """Return the run's writer. With a shared `checksum_cache`, many writers read each dataset once."""
        cache = {} if checksum_cache is None else checksum_cache

        def get_checksums() -> Checksums | None:
            if cache.get(self.dataset) is None:
                cache[self.dataset] = self._compute_checksums()
            return cache[self.dataset]

        identity = (self.study, self.stored_parameters, self.settings, get_checksums)
        return RunWriter(self.output_directory / self.run_name, *identity, overwrite=self.overwrite)

    def list_runs(self) -> Sequence[Experiment]:
        """Return an experiment for each run that the notebook writes."""
        return [self]

    def _compute_checksums(self) -> Checksums | None:
        if self.source is None:
            return {"files": compute_directory_checksum(self.dataset)}
        if archive := self.source.archive:  # planning a run must not start a download
            return {"files": archive.compute_checksum(self.dataset)} if archive.is_downloaded(self.dataset) else None
        # `datasets.fetch` verifies the files against these.
        registered = {name: datasets.load_registry()[name]["sha256"] for name in self.source.downloads}
        return {
            name: hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()
            for name, checksums in registered.items()
        }


def check_parameters(namespace: Mapping[str, Any], **rules: Rule) -> dict[str, Any]:
    """Refuse an unknown name or an invalid value in a notebook's `globals()`, and return the parameters."""
    _check_injected_names(namespace, rules)
    parameters = {name: namespace[name] for name in rules}
    check_values(parameters, rules)
    return parameters


def check_values(values: Mapping[str, Any], rules: Mapping[str, Rule]) -> None:
    """Raise `ValueError` for the first value that breaks its rule."""
    for name, value in values.items():
        rule = rules.get(name, type(value))
        if isinstance(rule, type):
            if type(value) is not rule and (type(value), rule) != (int, float):
                advice = ". papermill's -p converts values that look like numbers: use -r" if rule is str else ""
                raise ValueError(f"{name} must be of type {rule.__name__}, not {value!r}{advice}")
        elif isinstance(rule, range):
            if type(value) is not int or value not in rule:
                raise ValueError(f"{name} must be a whole number from {rule[0]} to {rule[-1]}, not {value!r}")
        else:
            check_choice(name, value, rule)


def list_dataset_choices(names: Collection[str], dataset: object) -> list[str]:
    """List the valid values of `dataset`: these names, and the value itself if it is a directory."""
    is_directory = isinstance(dataset, str) and dataset and Path(dataset).expanduser().is_dir()
    return [*names, str(dataset) if is_directory else "or the path of a directory"]


def _check_injected_names(namespace: Mapping[str, Any], valid_names: Collection[str]) -> None:
    """Check the names that papermill's cell assigns, read from IPython's history."""
    cells = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters\n")]
    for node in ast.walk(ast.parse(cells[-1])) if cells else []:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id not in valid_names:
            raise ValueError(f"Unknown parameter {node.id!r}. The parameters are: {', '.join(valid_names)}")

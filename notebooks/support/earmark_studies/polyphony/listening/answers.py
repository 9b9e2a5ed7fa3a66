"""A study's settings and answers: one JSON file for each participant, which is also what they download.

A file is replaced atomically, under a lock, so a dead kernel or a second window loses and duplicates nothing.
The fields of `Study`, `Answer` and `ParticipantRecord`, or their aliases, are the stored keys.
"""

import json
import re
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pandas as pd
from filelock import FileLock
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeInt, TypeAdapter, ValidationError

from earmark.io.files import is_hidden, write_atomically
from earmark.polyphony.assignment import VIEWS, assign_items
from earmark.polyphony.features import POLYPHONIES
from earmark.runs import get_dataset_name
from earmark.validation import check_choice

FORMAT_VERSION = 1
FILE_PATTERN = "listener-*.json"
AGE_GROUPS = ("18-24", "25-34", "35-44", "45-54", "55 or older")  # Sec. 4.2
NO_AGE = "not given"
AGE_CHOICES = (*AGE_GROUPS, NO_AGE)

type Polyphony = Annotated[int, Field(ge=min(POLYPHONIES), le=max(POLYPHONIES))]
type Duration = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Study:
    """The settings that fix a study's items and their assignment (Sec. 4.4). The default sizes are the paper's."""

    dataset: str
    per_polyphony: int = 15
    participants: int = 24
    per_participant: int = 15
    seed: int = 0

    def assign_items(self, polyphony: ArrayLike) -> pd.DataFrame:
        """Call `earmark.polyphony.assign_items` with these settings."""
        return assign_items(polyphony, self.participants, self.per_participant, self.seed)


@dataclass(frozen=True)
class Answer:
    """One estimated count with the true count, so that an analysis needs no audio."""

    item: NonNegativeInt
    view: str
    truth: Polyphony
    stems: dict[str, str]  # class label: stem name
    estimate: Polyphony
    certain: bool

    def __post_init__(self) -> None:
        check_choice("view", self.view, VIEWS)


@dataclass(frozen=True)
class ParticipantRecord:
    """One participant's answers, in the order given."""

    study: Study
    classes: list[str]
    participant: str  # the code
    age_group: str
    participant_index: Annotated[NonNegativeInt, Field(alias="seat")]  # in the table of `assign_items`
    simulated: bool  # of the responder, not the audio; no default, so that a file without it is rejected
    training_s: dict[str, Duration]
    answers: list[Answer]

    def __post_init__(self) -> None:
        check_choice("age_group", self.age_group, AGE_CHOICES)
        normalize_code(self.participant)
        if len({answer.item for answer in self.answers}) < len(self.answers):
            raise ValueError("an item is answered twice")

    @property
    def finished(self) -> bool:
        return len(self.answers) >= self.study.per_participant

    @property
    def file_name(self) -> str:
        return _get_file_name(self.participant)

    def to_json(self) -> str:
        fields = RECORD_ADAPTER.dump_python(self, by_alias=True)
        return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1) + "\n"


RECORD_ADAPTER = TypeAdapter(ParticipantRecord)


def normalize_code(code: str) -> str:
    """Return the participant code in lower case, if it is safe in a file name, in HTML and in a spreadsheet."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}", code.strip()):
        raise ValueError(
            "A participant code has 1 to 32 letters (A to Z), digits, - or _, and begins with a letter or a digit"
        )
    return code.strip().lower()


class AnswerStore:
    """The records of a running study, in a subdirectory of `parent` named after the dataset and created at sign-in."""

    def __init__(self, parent: str | Path, study: Study) -> None:
        self.directory = Path(parent).expanduser() / get_dataset_name(study.dataset)
        self.study = study
        self._lock = FileLock(self.directory / ".lock", timeout=30)

    def sign_in(self, code: str, age_group: str, classes: list[str]) -> ParticipantRecord:
        """Return the participant's record. A new code gets a new record, with a least used index."""
        code = normalize_code(code)
        check_choice("The age group", age_group, AGE_CHOICES)
        self.directory.mkdir(parents=True, exist_ok=True)
        with self._lock:
            if not (self.directory / _get_file_name(code)).exists():
                index = self._select_participant_index(code)
                record = ParticipantRecord(
                    self.study, classes, code, age_group, index, simulated=False, training_s={}, answers=[]
                )
                self._write_record(code, record)
            record = self._read_record(code)
        if record.age_group != age_group:  # most likely two people who chose the same code
            raise ValueError("This code is in use with another age group. Give that one to resume, or take a new code")
        return record

    def add_training_time(self, code: str, step: str, duration_s: float) -> ParticipantRecord:
        """Add `duration_s` to the time spent in a training step, and return the updated record."""
        with self._lock:
            record = self._read_record(code)
            record.training_s[step] = round(record.training_s.get(step, 0) + duration_s, 2)
            self._write_record(code, record)
        return record

    def add_answer(self, code: str, position: int, answer: Answer) -> ParticipantRecord:
        """Save `answer` unless `position` already has one, and return the updated record."""
        with self._lock:
            record = self._read_record(code)
            if position > len(record.answers):
                raise ValueError(f"{record.file_name} lacks earlier answers. Reload the page and sign in again")
            if position == len(record.answers):
                record.answers.append(answer)
                self._write_record(code, record)
        return record

    def _select_participant_index(self, code: str) -> int:
        index_by_code = {}
        for path in self.directory.glob(FILE_PATTERN):
            try:
                record = read_record(path)
            except ValueError, OSError:
                continue  # must not block other participants; its own code and `read_records` report the error
            self._check_study(record, path)
            index_by_code[record.participant] = record.participant_index
        usage_counts = Counter(index_by_code.values())
        # The search starts at an index derived from the code. Otherwise all participants with a directory of their
        # own, as on Binder, would get the same items.
        start = zlib.crc32(code.encode())
        indices = [(start + offset) % self.study.participants for offset in range(self.study.participants)]
        return min(indices, key=lambda index: usage_counts[index])

    def _check_study(self, record: ParticipantRecord, path: Path) -> None:
        if record.study != self.study:
            raise ValueError(f"{path} belongs to a study with other settings, {record.study}. Choose another directory")

    def _read_record(self, code: str) -> ParticipantRecord:
        path = self.directory / _get_file_name(code)
        record = read_record(path)
        self._check_study(record, path)
        return record

    def _write_record(self, code: str, record: ParticipantRecord) -> None:
        write_atomically(self.directory / _get_file_name(code), record.to_json().encode())


def read_record(path: Path) -> ParticipantRecord:
    """Read one participant's file, whatever its name."""
    try:
        fields = json.loads(path.read_bytes())  # unlike pydantic's parser, accepts a byte order mark
        version = fields.pop("format_version", None) if isinstance(fields, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(f"it has format version {version}; this earmark reads {FORMAT_VERSION}")
        # In strict mode, only JSON input is converted to dataclasses.
        return RECORD_ADAPTER.validate_json(json.dumps(fields), strict=True, extra="forbid")
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "record"
        raise ValueError(f"{path} cannot be read as answers: {location}: {first_error['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as answers: {error}") from None


def read_records(path: str | Path) -> list[ParticipantRecord]:
    """Read one file, or the answer files under a directory. Of a record's copies, the longest is returned."""
    path = Path(path).expanduser()
    files = [path] if path.is_file() else _find_answer_files(path)
    if not files:
        raise FileNotFoundError(f"No answers ({FILE_PATTERN}) in or under {path}")
    records = {file: read_record(file) for file in files}
    first_record = records[files[0]]
    longest_files: dict[str, Path] = {}
    for file, record in sorted(records.items(), key=lambda entry: -len(entry[1].answers)):
        if record.study.dataset != first_record.study.dataset or record.simulated != first_record.simulated:
            raise ValueError(
                f"{files[0]} and {file} differ in `dataset` or `simulated`, so they cannot be pooled. "
                "Give a directory that holds one kind"
            )
        longest_file = longest_files.setdefault(record.participant, file)
        if record.answers != records[longest_file].answers[: len(record.answers)]:
            raise ValueError(
                f"{longest_file} and {file} have one code but different answers. Change `participant` in one"
            )
    return [records[longest_files[code]] for code in sorted(longest_files)]


def _get_file_name(code: str) -> str:
    return f"listener-{normalize_code(code)}.json"


def _find_answer_files(directory: Path) -> list[Path]:
    """List the answer files, without the hidden copies that Jupyter and macOS create."""
    paths = [path for path in sorted(directory.rglob("*.json")) if path.is_file() and not is_hidden(path, directory)]
    return [path for path in paths if path.match(FILE_PATTERN) or _has_record_keys(path)]


def _has_record_keys(path: Path) -> bool:
    """Recognize a download that was saved under another name, so that its participant is not silently omitted."""
    with path.open("rb") as file:
        header = file.read(2**16)
    return all(key in header for key in (b'"format_version"', b'"age_group"', b'"seat"'))

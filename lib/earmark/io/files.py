"""Users' files: listing, checksums, atomic writes, and resumable passes over a directory."""

import hashlib
import json
import os
import unicodedata
import uuid
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import pandas as pd

from earmark import __version__
from earmark.io.audio import SUFFIXES, VIDEO_SUFFIXES, get_file_version, list_source_files, open_audio
from earmark.io.containers import has_audio_signature
from earmark.io.decoding import NoAudioStreamError
from earmark.io.tables import format_csv

ANNOTATION_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".mat", ".textgrid")
UNSUPPORTED_SUFFIXES = (
    *(".raw", ".pcm", ".wac", ".w4v", ".zc", ".sd2", ".shn", ".ra", ".dss", ".ds2", ".m4p", ".aax", ".aup3", ".mid"),
    *(".midi", ".ebin", ".bbin", ".sud", ".dsf", ".mts", ".m2ts", ".mpg", ".mpeg", ".flv", ".mxf"),
)


class FailedFilesError(ValueError):
    """Some files failed. `process_directory` adds the combined `table` and the names of the other `recordings`."""

    failures: list[str]
    table: pd.DataFrame
    recordings: list[str]


def get_cache_directory() -> Path:
    """Return the directory for derived features. It is separate from the data, which may be read-only."""
    import pooch  # slow to import

    return Path(os.environ.get("EARMARK_CACHE") or pooch.os_cache("earmark") / "derived").expanduser()


def is_hidden(path: PurePath, root: PurePath | None = None) -> bool:
    """Return whether the name of `path`, or with `root` any component below `root`, starts with a dot."""
    parts = [path.name] if root is None else path.relative_to(root).parts
    return any(part.startswith(".") for part in parts)


def list_files(directory: Path) -> list[Path]:
    """List all files under `directory`, sorted. Symbolic links are followed, and each directory is listed once."""
    paths: list[Path] = []
    visited = set()
    pending = [directory]
    while pending:
        current = pending.pop()
        if current.resolve() in visited:
            continue
        visited.add(current.resolve())
        for path in _list_entries(current):
            if not path.is_dir():
                paths.append(path)
            elif path.is_symlink() or is_hidden(path):
                # Visited last, so that a directory with several paths keeps its direct, visible one.
                if not directory.resolve().is_relative_to(path.resolve()):
                    pending.insert(0, path)
            else:
                pending.append(path)
    return sorted(paths)


def _list_entries(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except PermissionError:
        warnings.warn(f"Skipped {directory}: no permission to list the directory", stacklevel=2)
        return []


def find_audio_files(path: str | Path) -> list[Path]:
    """Return `path` if it is a file, else the audio files under it. A warning names each skipped audio file."""
    root = Path(path).expanduser()
    if root.is_file():
        return [root]
    if not root.is_dir():
        raise FileNotFoundError(f"There is no file or directory {root}")
    audio_paths = list(_select_audio_files(root))
    if not audio_paths:
        raise FileNotFoundError(f"No audio ({', '.join(SUFFIXES)}) in or under {root}")
    return audio_paths


def _select_audio_files(root: Path) -> Iterator[Path]:
    for path in list_files(root):
        if path.name.startswith("._"):  # macOS metadata, with the suffix of the file it describes
            continue
        if reason := _get_skip_reason(path, root):
            warnings.warn(f"Skipped {path}: {reason}", stacklevel=3)
        elif path.suffix.lower() in SUFFIXES:
            yield path


def _get_skip_reason(path: Path, root: Path) -> str | None:
    """Return why a file that may be audio is not read, or None if it is read or is not audio."""
    suffix = path.suffix.lower()
    has_audio_suffix = suffix in SUFFIXES + UNSUPPORTED_SUFFIXES
    if is_hidden(path, root):
        return "it is hidden" if has_audio_suffix else None
    if suffix in UNSUPPORTED_SUFFIXES:
        return f"the format {path.suffix} is not supported. Convert it to WAV or FLAC"
    if not path.is_file():  # a broken link without a suffix may be that of a directory
        return "it is a broken symbolic link or not a regular file" if has_audio_suffix or not suffix else None
    try:
        if suffix in VIDEO_SUFFIXES:
            open_audio(path)
        elif suffix not in SUFFIXES + ANNOTATION_SUFFIXES and has_audio_signature(path):
            return "it holds audio, but has no audio suffix. Add one, such as .wav"
    except NoAudioStreamError:
        return "it is a video without an audio stream"
    except OSError, ValueError:
        pass  # an unreadable audio file stays listed, so that reading it fails the run
    return None


def map_files[T](paths: Iterable[Path], function: Callable[[Path], T]) -> tuple[dict[Path, T], list[str]]:
    """Apply `function` to each path. Return the results by path, and the error message of each failure."""
    from tqdm import tqdm  # slow to import

    results = {}
    failures = []
    for path in tqdm(list(paths), unit="file", leave=False):
        try:
            results[path] = function(path)
        except (OSError, ValueError) as error:
            failures.append(str(error) if str(path) in str(error) else f"{path}: {error}")
    return results, failures


def raise_failures(failures: list[str]) -> None:
    """Raise a `FailedFilesError` that lists `failures`, if there are any."""
    if failures:
        error = FailedFilesError("\n".join([f"{len(failures)} of the files failed:", *failures]))
        error.failures = failures
        raise error


def compute_directory_checksum(directory: str | Path) -> str:
    """Compute a SHA-256 of the relative paths and the contents of the audio and annotations under `directory`."""
    root = Path(directory).expanduser()
    entries = []
    for path in list_files(root):
        is_data = path.suffix.lower() in (*SUFFIXES, ".rec", *ANNOTATION_SUFFIXES) and path.is_file()
        if is_data and not is_hidden(path, root) and not (path.parent / "run.json").exists():
            name = unicodedata.normalize("NFC", path.relative_to(root).as_posix()).encode(errors="surrogateescape")
            entries.append(name + b"\0" + bytes.fromhex(compute_file_checksum(path)))
    return hashlib.sha256(b"".join(sorted(entries))).hexdigest()


def compute_file_checksum(path: Path) -> str:
    """Compute the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` to a hidden temporary file and rename it to `path`, creating parent directories.

    A failed or killed write leaves `path` unchanged. The file mode follows the umask.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_new_files(texts: Mapping[Path, str], overwrite: bool = False) -> None:
    """Write each text to its path. Without `overwrite`, refuse if any file differs: a user may have corrected it."""
    for path, text in texts.items():
        if path.exists() and path.read_bytes() != text.encode() and not overwrite:
            raise FileExistsError(f"{path} exists and differs. Choose another output_dir, or set overwrite=True")
    for path, text in texts.items():
        write_atomically(path, text.encode())


def group_copies(item_keys: Sequence[Iterable[Hashable]]) -> list[list[int]]:
    """Group the indices of items that share a key, such as a name or a checksum, directly or through other items."""
    from scipy.cluster.hierarchy import DisjointSet  # a slow import, which only training needs

    groups = DisjointSet(range(len(item_keys)))
    first_indices: dict[Hashable, int] = {}
    for index, keys in enumerate(item_keys):
        for key in keys:
            groups.merge(index, first_indices.setdefault(key, index))
    return sorted(map(sorted, groups.subsets()))


def process_directory(
    path: str | Path,
    output_directory: str | Path,
    compute_table: Callable[[Path], pd.DataFrame],
    format_files: Callable[[str, pd.DataFrame], Mapping[str, str]],
    *,
    table_name: str,
    settings: object,
    overwrite: bool = False,
    audio_paths: Sequence[Path] | None = None,
) -> pd.DataFrame:
    """Compute a table for each recording, write its files as soon as it is done, and combine the tables.

    A rerun computes only the tables whose audio or `settings` changed, and writes only missing or outdated files.
    Concurrent calls with one `output_directory` run in turn.

    Parameters
    ----------
    path : str or Path
        A directory or one audio file. A recording's name is its path relative to that directory, or the file's name.
    output_directory : str or Path
        It also gets a hidden manifest, which holds the tables and the checksums of the written files.
    compute_table : callable
        Takes an audio path. The cells of its table are numbers, strings or lists of them.
    format_files : callable
        Takes a recording's name and table, and returns the text of each file by its path in `output_directory`.
    table_name : str
        File name of the combined CSV. Its floats have four decimals, and its lists are joined by "; ".
    settings : object
        Everything besides the audio that determines the tables, in a form that `json` serializes.
    overwrite : bool
        Also replace files that were edited, or that this function did not write. Otherwise such a file is kept, and
        is a failure unless it is an edit of the current output.
    audio_paths : sequence of Path, optional
        The recordings, if they are only some of ``find_audio_files(path)``.

    Returns
    -------
    pandas.DataFrame
        The rows of all the tables, with the recording's name in the first column, `recording`.

    Raises
    ------
    FailedFilesError
        If any file failed, after the others and their combined table are written.
    """
    from filelock import FileLock  # slow to import

    root = Path(path).expanduser()
    input_directory = root if root.is_dir() else root.parent
    audio_paths = find_audio_files(root) if audio_paths is None else audio_paths
    names = {audio_path: audio_path.relative_to(input_directory).as_posix() for audio_path in audio_paths}
    settings_checksum = _hash_text(json.dumps([__version__, settings], sort_keys=True))
    directory = Path(output_directory).expanduser()
    directory.mkdir(parents=True, exist_ok=True)

    def process_recording(audio_path: Path) -> pd.DataFrame:
        name = names[audio_path]
        previous = manifest.entries.get(name, {})
        source = _describe_source(audio_path, previous) | {"settings": settings_checksum}
        is_current = all(previous.get(key) == source[key] for key in ("audio", "settings"))
        table = _deserialize_table(previous["table"]) if is_current else compute_table(audio_path)
        entry = source | {"table": previous["table"] if is_current else _serialize_table(table)}
        manifest.write_files(name, entry, format_files(name, table), is_current=is_current)
        return table

    with FileLock(directory / ".earmark.lock"):
        manifest = _Manifest(directory / f".{table_name}.jsonl", overwrite)
        tables, failures = map_files(audio_paths, process_recording)
        combined = _combine_tables({names[audio_path]: table for audio_path, table in tables.items()})
        try:
            manifest.write_files(table_name, {}, {table_name: _format_combined_table(combined)}, is_current=True)
        except OSError as error:
            failures.append(str(error))
    try:
        raise_failures(failures)
    except FailedFilesError as error:
        error.table = combined
        error.recordings = [names[audio_path] for audio_path in tables]
        raise
    return combined


class _Manifest:
    """An append-only log of the files written to its directory. Each line is an entry; the last of a name is valid.

    An entry's "files" maps each path to the checksums of its current text and of the text that this replaced. The
    entry is appended first, so a file is recognized whenever the process is killed.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.overwrite = overwrite
        self.entries: dict[str, dict[str, Any]] = {}
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        valid_lines = {}
        for line in lines:
            with suppress(ValueError):  # a killed process can leave a partial line
                entry = json.loads(line)
                self.entries[entry["name"]] = entry
                valid_lines[entry["name"]] = line.rstrip() + b"\n"
        if list(valid_lines.values()) != lines:
            write_atomically(path, b"".join(valid_lines.values()))

    def write_files(self, name: str, entry: dict[str, Any], texts: Mapping[str, str], *, is_current: bool) -> None:
        """Record `entry` and write `texts`, or raise `FileExistsError` before any of them is written."""
        previous = self.entries.get(name, {})
        checksums = dict(previous.get("files", {}))
        pending_texts = {}
        for file_name, text in texts.items():
            path = self.path.parent / file_name
            new_checksum = _hash_text(text)
            old_checksum = compute_file_checksum(path) if path.exists() else None
            own_checksums = checksums.get(file_name, [None])
            is_replaceable = self.overwrite or old_checksum in (None, new_checksum, *own_checksums)
            if not is_replaceable and is_current and own_checksums[0] == new_checksum:
                continue
            if not is_replaceable:
                raise FileExistsError(
                    f"{path} exists, and was edited or written by another program. "
                    "Move it, choose another output_dir, or set overwrite=True"
                )
            if old_checksum != new_checksum:
                pending_texts[path] = text
            if old_checksum != new_checksum or own_checksums[0] != new_checksum:
                checksums[file_name] = [new_checksum, old_checksum]
        entry = entry | {"name": name, "files": checksums}
        if entry != previous:
            with self.path.open("a") as file:
                file.write(json.dumps(entry) + "\n")
        for path, text in pending_texts.items():
            # Unlike `write_atomically`: no fsync, which can take longer than a short recording, and a fixed
            # temporary name, so that a rerun removes what a killed process left.
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_name(".earmark.tmp")
            temporary_path.write_bytes(text.encode(errors="surrogateescape"))
            temporary_path.replace(path)


def _describe_source(path: Path, previous: Mapping[str, Any]) -> dict[str, str]:
    """Return a recording's version and checksum. It is read only if the version differs from the `previous` one."""
    version = get_file_version(path)
    if previous.get("version") == version:
        return {"version": version, "audio": previous["audio"]}
    return {"version": version, "audio": "".join(map(compute_file_checksum, list_source_files(path)))}


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def _serialize_table(table: pd.DataFrame) -> str:
    return json.dumps([(name, str(column.dtype), column.tolist()) for name, column in table.items()])


def _deserialize_table(text: str) -> pd.DataFrame:
    return pd.DataFrame({name: pd.Series(values, dtype=dtype) for name, dtype, values in json.loads(text)})


def _combine_tables(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    combined = pd.concat(tables.values(), ignore_index=True) if tables else pd.DataFrame()
    names = [name for name, table in tables.items() for _ in range(len(table))]
    combined.insert(0, "recording", pd.Series(names, dtype=str))
    return combined


def _format_combined_table(table: pd.DataFrame) -> str:
    def join_list(value: object) -> object:
        return "; ".join(map(str, value)) if isinstance(value, list) else value

    joined_columns = {name: table[name].map(join_list) for name in table.columns[table.dtypes == "object"]}
    return format_csv(table.assign(**joined_columns), "%.4f")

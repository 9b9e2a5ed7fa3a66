"""Users' files: listing, per-file error collection, checksums and atomic writes."""

import hashlib
import os
import unicodedata
import uuid
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

import pooch
from tqdm import tqdm

from earmark.io.audio import SUFFIXES, VIDEO_SUFFIXES
from earmark.io.decoding import Decoder, NoAudioStreamError

ANNOTATION_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".mat", ".textgrid")
# Headerless, proprietary, encrypted or project formats.
UNSUPPORTED_SUFFIXES = (".raw", ".pcm", ".wac", ".w4v", ".zc", ".sd2", ".m4p", ".aax", ".aup3", ".mid", ".midi", ".ra")


def get_cache_directory() -> Path:
    """Return the directory for derived features. It is separate from the data, which may be read-only."""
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
        is_resource_fork = path.name.startswith("._")  # macOS metadata, with the suffix of the file it describes
        if is_resource_fork or path.suffix.lower() not in SUFFIXES + UNSUPPORTED_SUFFIXES:
            continue
        if reason := _get_skip_reason(path, root):
            warnings.warn(f"Skipped {path}: {reason}", stacklevel=3)
        else:
            yield path


def _get_skip_reason(path: Path, root: Path) -> str | None:
    if is_hidden(path, root):
        return "it is hidden"
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        return f"the format {path.suffix} is not supported. Convert it to WAV or FLAC"
    if not path.is_file():
        return "it is a broken symbolic link or not a regular file"
    with suppress(OSError, ValueError):  # an unreadable file stays listed, so that reading it fails the run
        if path.suffix.lower() in VIDEO_SUFFIXES:
            try:
                Decoder(path)
            except NoAudioStreamError:
                return "it is a video without an audio stream"
    return None


def map_files[T](paths: Iterable[Path], function: Callable[[Path], T]) -> tuple[dict[Path, T], list[str]]:
    """Apply `function` to each path. Return the results by path, and the error message of each failure."""
    results = {}
    failures = []
    for path in tqdm(list(paths), unit="file", leave=False):
        try:
            results[path] = function(path)
        except (OSError, ValueError) as error:
            failures.append(str(error))
    return results, failures


def raise_failures(failures: list[str]) -> None:
    """Raise a `ValueError` that lists `failures`, if there are any."""
    if failures:
        raise ValueError("\n".join([f"{len(failures)} of the files failed:", *failures]))


def compute_directory_checksum(directory: str | Path) -> str:
    """Compute a SHA-256 of the relative paths and the contents of the audio and annotations under `directory`."""
    root = Path(directory).expanduser()
    entries = []
    for path in list_files(root):
        is_data = path.suffix.lower() in SUFFIXES + ANNOTATION_SUFFIXES and path.is_file()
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
            raise FileExistsError(f"{path} is there already and differs. Choose another output_dir, or set overwrite")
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

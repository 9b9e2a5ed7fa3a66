"""Datasets that are downloaded by DOI or unpacked by the user."""

import hashlib
import json
import shutil
import tarfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pooch
import requests

from earmark import datasets
from earmark.io.files import is_hidden

# pooch does not check the status of Zenodo's API, so an error response raises one of these.
API_ERRORS = (KeyError, requests.JSONDecodeError)


@dataclass(frozen=True)
class Archive:
    """A dataset published under a DOI. In each method, `dataset` is its name or a directory with its files."""

    name: str
    doi: str
    file_pattern: str  # matches files that no other dataset has
    label_pattern: str = "*.csv"

    def matches(self, dataset: str) -> bool:
        """Return whether `dataset` refers to this archive."""
        if dataset == self.name:
            return True
        return dataset not in datasets.load_registry() and any(Path(dataset).expanduser().rglob(self.file_pattern))

    def is_downloaded(self, dataset: str) -> bool:
        """Return whether `locate` needs no download."""
        directory = self._get_directory(dataset)
        return directory.is_dir() and any(directory.iterdir())

    def locate(self, dataset: str) -> Path:
        """Return the directory of the files, which are downloaded and unpacked first if `dataset` is the name."""
        directory = self._get_directory(dataset)
        if dataset == self.name and not self.is_downloaded(dataset):
            self._download(directory)
        return directory

    def compute_checksum(self, dataset: str) -> str:
        """Hash the relative paths, the labels' contents and the audio files' sizes: the audio is too large to read."""
        root = self.locate(dataset)
        digest = hashlib.sha256()
        for path in find_files(root, "*"):
            is_audio = path.suffix in (".wav", ".w64")
            if is_audio or path.match(self.label_pattern) or path.suffix == ".npy":
                contents = f"{path.name} {path.stat().st_size}".encode() if is_audio else path.read_bytes()
                digest.update(json.dumps(path.relative_to(root).parts).encode() + hashlib.sha256(contents).digest())
        return digest.hexdigest()

    def _get_directory(self, dataset: str) -> Path:
        return datasets.get_data_directory() / dataset if dataset == self.name else Path(dataset).expanduser()

    def _download(self, directory: Path) -> None:
        download_directory = directory.with_name(f"{directory.name}-downloads")
        staging_directory = directory.with_name(f"{directory.name}-partial")
        try:
            paths = download_doi(self.doi, download_directory)
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir()
            for path in paths:
                _unpack(path, staging_directory)
            if not find_files(staging_directory, self.file_pattern):
                raise ValueError(f"https://doi.org/{self.doi} has no file that matches {self.file_pattern}")
        except (datasets.DataUnavailableError, OSError, ValueError, tarfile.TarError, zipfile.BadZipFile) as error:
            raise datasets.DataUnavailableError(
                f"{self.name} is unavailable: {error}. Unpack it into {directory}, or give its directory as dataset."
            ) from None
        staging_directory.rename(directory)
        shutil.rmtree(download_directory)


def download_doi(doi: str, directory: Path, names: Sequence[str] = ()) -> list[Path]:
    """Download and verify the named files of a record, by default all. Transient errors are retried with backoff."""
    record = pooch.create(directory, f"doi:{doi}/")
    try:
        datasets.call_with_backoff(record.load_registry_from_doi, *API_ERRORS)
        if not record.registry:
            raise ValueError("the record lists no files")
        paths = []
        for name in names or record.registry:
            if Path(name).name != name or name == "..":
                raise ValueError(f"the record lists {name!r}, which is not a plain file name")
            fetch_file = partial(record.fetch, name, progressbar=True)
            paths.append(Path(datasets.call_with_backoff(fetch_file, *API_ERRORS, is_online=True)))
    except (OSError, ValueError, KeyError) as error:
        raise datasets.DataUnavailableError(
            f"could not download https://doi.org/{doi} ({type(error).__name__}: {error})"
        ) from None
    return paths


def find_files(directory: Path, pattern: str) -> list[Path]:
    """List the files under `directory` that match `pattern`, except hidden ones such as macOS resource forks."""
    return sorted(path for path in directory.rglob(pattern) if not is_hidden(path) and path.is_file())


def prepare_dataset(dataset: str, *, download: bool) -> bool:
    """For notebook cells that need real data: print its credit, or why the cell is skipped."""
    if download or datasets.is_downloaded(dataset):
        datasets.fetch(dataset)
        print(f"Real data: {datasets.get_credit(dataset)}.")
        return True
    print(f"Skipped: {dataset} is not on this machine. Set download = True to fetch it.")
    return False


def _unpack(path: Path, directory: Path) -> None:
    """Both extractors keep every member inside `directory`."""
    if path.suffix == ".zip":
        shutil.unpack_archive(path, directory)
    elif path.name.endswith((".tar", ".tar.gz", ".tgz")):
        shutil.unpack_archive(path, directory, filter="data")
    else:
        shutil.copy(path, directory)

"""Real data, fetched from pinned addresses into the directory that ``EARMARK_DATA`` names.

``registry.json`` gives each dataset's ``credit``, the ``sha256`` of each of its files, and its ``url``: one base
address, or a mapping from prefixes of file names to the addresses that replace them.
"""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from earmark.validation import check_choice

__all__ = ["DataUnavailableError", "fetch", "get_credit", "get_data_directory", "is_downloaded"]


class DataUnavailableError(OSError):
    """Data or weights are not on disk and could not be fetched."""


def fetch(dataset: str) -> list[Path]:
    """Download a dataset's missing files, and verify the SHA-256 of all of them.

    Parameters
    ----------
    dataset : str
        A name in ``registry.json``, such as ``"finch-pairs"`` or ``"esc10"``.

    Returns
    -------
    list of Path
        The files, sorted by name.

    Raises
    ------
    ValueError
        If `dataset` is not registered.
    DataUnavailableError
        If a download fails or has the wrong checksum. The message names the file, its address and its directory.

    Examples
    --------
    >>> if is_downloaded("usm-metadata"):  # without this condition, the first call downloads
    ...     paths = fetch("usm-metadata")
    """
    # Imported here, as `detect` and `count` download nothing.
    import pooch
    from tqdm import tqdm

    checksums = _get_entry(dataset)["sha256"]
    paths = {name: get_data_directory() / dataset / name for name in sorted(checksums)}
    pooch.get_logger().setLevel("WARNING")  # one progress bar instead of a line for each file
    for name in paths if is_downloaded(dataset) else tqdm(paths, desc=f"Fetching {dataset}", unit="file"):
        url = get_url(dataset, name)
        path = paths[name]
        try:
            pooch.retrieve(url, checksums[name], path.name, path.parent)
        except (OSError, ValueError) as error:
            message = f"Could not fetch {path.name} from {url} ({error}). Download it into {path.parent}."
            raise DataUnavailableError(message) from None
    return list(paths.values())


def is_downloaded(dataset: str) -> bool:
    """Check whether every file of a dataset is on disk, so that `fetch` needs no network.

    Raises
    ------
    ValueError
        If `dataset` is not registered.

    Examples
    --------
    >>> available = [name for name in ("esc10", "finch-pairs") if is_downloaded(name)]
    """
    directory = get_data_directory() / dataset
    return all((directory / name).exists() for name in _get_entry(dataset)["sha256"])


def get_data_directory() -> Path:
    """Return the directory of downloaded data: ``EARMARK_DATA``, or by default the user's cache directory.

    Examples
    --------
    >>> esc10_directory = get_data_directory() / "esc10"
    """
    import pooch

    return Path(os.environ.get("EARMARK_DATA") or pooch.os_cache("earmark")).expanduser()


def get_credit(dataset: str) -> str:
    """Return a dataset's authors and licence.

    Raises
    ------
    ValueError
        If `dataset` is not registered.

    Examples
    --------
    >>> get_credit("esc10")
    'ESC-10 by K. J. Piczak, from Freesound recordings (CC BY 3.0)'
    """
    return _get_entry(dataset)["credit"]


def get_url(dataset: str, name: str = "") -> str:
    """Return the address of the file `name` of a dataset; without `name`, the dataset's base address."""
    url = _get_entry(dataset)["url"]
    addresses = {"": url} if isinstance(url, str) else url
    prefix = max(filter(name.startswith, addresses), key=len)
    return addresses[prefix] + quote(name.removeprefix(prefix))


@cache
def load_registry() -> dict[str, Any]:
    """Read ``registry.json``."""
    return json.loads(Path(__file__).with_name("registry.json").read_bytes())


def _get_entry(dataset: str) -> dict[str, Any]:
    check_choice("dataset", dataset, load_registry())
    return load_registry()[dataset]

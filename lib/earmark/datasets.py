"""Real data, fetched from pinned addresses into the directory that ``EARMARK_DATA`` names.

``registry.json`` gives each dataset's ``credit``, the ``sha256`` of each of its files, and its ``url``: one base
address, or a mapping from prefixes of file names to the addresses that replace them.
"""

import json
import math
import os
import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from earmark.validation import check_choice

__all__ = ["DataUnavailableError", "fetch", "get_credit", "get_data_directory", "is_downloaded"]

RETRY_DELAYS_S = (2, 4, 8, 16, 32, 64)
MAX_RETRY_AFTER_S = 3600  # if a server asks for a longer delay, the download fails
TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


class DataUnavailableError(OSError):
    """Data or weights are not on disk and could not be fetched."""


def fetch(dataset: str) -> list[Path]:
    """Download a dataset's missing files, and verify the SHA-256 of all of them.

    Rate limits, server errors and interrupted transfers are retried, with backoff.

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
    from tqdm import tqdm  # imported here, as is pooch, because `detect` and `count` download nothing

    checksums = _get_entry(dataset)["sha256"]
    names = sorted(checksums)
    paths = []
    is_online = False
    for name in names if is_downloaded(dataset) else tqdm(names, desc=f"Fetching {dataset}", unit="file"):
        was_missing = not (get_data_directory() / dataset / name).exists()
        paths.append(fetch_file(dataset, name, checksums[name], is_online=is_online))
        is_online |= was_missing
    return paths


def fetch_file(dataset: str, name: str, sha256: str | None, *, is_online: bool = False) -> Path:
    """Return the file `name` of a dataset, which is downloaded unless it exists with that checksum."""
    import pooch

    pooch.get_logger().setLevel("WARNING")  # or it logs a line for each file
    url = get_url(dataset, name)
    path = get_data_directory() / dataset / name
    try:
        call_with_backoff(lambda: pooch.retrieve(url, sha256, path.name, path.parent), is_online=is_online)
    except (OSError, ValueError) as error:
        message = f"Could not fetch {path.name} from {url} ({error}). Download it into {path.parent}."
        raise DataUnavailableError(message) from None
    return path


def call_with_backoff[T](request: Callable[[], T], *other_errors: type[Exception], is_online: bool = False) -> T:
    """Call `request`, and retry it after transient HTTP errors, interrupted transfers and `other_errors`.

    Each delay is at least the response's Retry-After. A failure to connect is retried only if the machine `is_online`,
    or the server has answered an earlier attempt, so that an offline machine fails at once.
    """
    import pooch
    import requests
    from urllib3.exceptions import MaxRetryError

    transfer_errors = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)
    for delay_s in RETRY_DELAYS_S:
        try:
            return request()
        except requests.HTTPError as error:
            if error.response is None or error.response.status_code not in TRANSIENT_STATUS_CODES:
                raise
            retry_after_s = _parse_retry_after(error.response.headers.get("Retry-After", ""))
            if retry_after_s > MAX_RETRY_AFTER_S:
                raise OSError(f"{error}; the server asks to retry after {retry_after_s:.0f} s") from None
            delay_s = max(delay_s, math.ceil(retry_after_s))
            cause = str(error)
        except transfer_errors + other_errors as error:
            could_not_connect = any(isinstance(argument, MaxRetryError) for argument in error.args)
            if could_not_connect and not is_online:
                raise
            cause = repr(error)
        is_online = True
        pooch.get_logger().warning("Retrying in %d s after %s", delay_s, cause)
        time.sleep(delay_s)
    return request()


def _parse_retry_after(header: str) -> float:
    """Convert a number of seconds or an HTTP date to a delay in seconds. Any other value gives 0."""
    if date := parsedate_tz(header):
        return mktime_tz(date) - time.time()
    return int(header) if header.strip().isdecimal() else 0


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

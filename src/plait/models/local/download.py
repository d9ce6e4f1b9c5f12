"""Finds a model's GGUF file: on disk, in the cache, or on the Hugging Face hub."""

import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from plait.models.failures import Unusable

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_DEFAULT_GGUF = (f"{DEFAULT_MODEL}-GGUF", "smollm2-360m-instruct-q8_0.gguf")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/((?:\w[\w.-]*/)*\w[\w.-]*\.gguf))?", re.ASCII)
_SPLIT = re.compile(r"-\d{5}-of-\d{5}\.gguf$")


def is_hub_name(name: str) -> bool:
    """Whether `name` is `OWNER/REPOSITORY` or `OWNER/REPOSITORY/FILE.gguf`."""
    match = _HUB_NAME.fullmatch(name)
    return match is not None and not match[1].endswith(".gguf")


def cached_file(name: str) -> Path:
    """Where the model with this hub name is kept, once it is downloaded."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "plait", f"{name.replace('/', '--').removesuffix('.gguf')}.gguf")


def download(name: str) -> None:
    """Download the model to `cached_file(name)`, which only ever appears whole."""
    from filelock import FileLock

    target = cached_file(name)
    stem = target.with_name(name.replace("/", "--"))
    work = Path(f"{stem}.download")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{stem}.lock"):
            if not target.exists():
                print(f"Downloading {name} to {target.parent}. This happens once.", file=sys.stderr)
                whole = _fetch_gguf(name, work)
                with whole.open("rb+") as file:
                    os.fsync(file.fileno())
                whole.replace(target)
                shutil.rmtree(work, ignore_errors=True)
    except Unusable:
        raise
    except Exception as error:
        raise Unusable(f"it could not be downloaded: {_reason(error)}") from None


def _fetch_gguf(name: str, work: Path) -> Path:
    from huggingface_hub import constants, get_session, hf_hub_download, list_repo_files

    def get(repository: str, file: str) -> Path:
        return Path(hf_hub_download(repository, file, local_dir=work))

    # With no network, the client would retry each request for most of a minute before it says so.
    get_session().head(f"{constants.ENDPOINT}/{name}", timeout=constants.HF_HUB_ETAG_TIMEOUT)
    owner, repository, *path = name.split("/")
    repository = f"{owner}/{repository}"
    if name == DEFAULT_MODEL:
        # A mirror of the hub may have the model's weights, but not its publisher's GGUF file.
        with suppress(OSError):
            return get(*_DEFAULT_GGUF)
    files = ["/".join(path)] if path else list_repo_files(repository)
    if ready := [file for file in files if file.endswith(".gguf")]:
        return get(repository, _choose(repository, ready))

    from plait.models.local.convert import SOURCES, can_convert, convert

    if set(SOURCES) <= set(files):
        *settings, weights = SOURCES
        for file in settings:
            get(repository, file)
        if can_convert(work):
            get(repository, weights)
            print("Converting it to GGUF.", file=sys.stderr)
            convert(work, work / "converted.gguf")
            return work / "converted.gguf"
    raise Unusable("its repository has no GGUF file; name one that has, often the same name with '-GGUF'")


def _choose(repository: str, files: list[str]) -> str:
    whole = [file for file in files if not _SPLIT.search(file) and "mmproj" not in file]
    if not whole:
        raise Unusable("it comes in several files; download them yourself, and give the path of the first")
    preferred = [file for size in ("q4_k_m", "q8_0") for file in whole if size in file.lower()]
    if not preferred and len(whole) > 1:
        raise Unusable(f"name one of its files, as in '{repository}/{whole[0]}': {', '.join(whole)}")
    return (preferred or whole)[0]


def _reason(error: Exception) -> str:
    cause = error.__cause__ or error
    statuses = [getattr(getattr(it, "response", None), "status_code", None) for it in (error, cause)]
    if status := next(filter(None, statuses), None):
        advice = "try again later" if status >= 429 else "check its name, and set HF_TOKEN if it is gated"
        return f"the hub answered with HTTP {status}; {advice}"
    return (
        f"{str(cause).strip().rstrip('.')}; check the network and the disk, or give the path of a GGUF file"
    )

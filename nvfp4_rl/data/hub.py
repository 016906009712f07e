"""Downloads the chosen files of a data set from the Hugging Face hub, or finds them in its cache."""

import glob
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

from nvfp4_rl.data.cards import CARD
from nvfp4_rl.errors import UserError
from nvfp4_rl.progress import DownloadBar


def commit_of(name: str, revision: str | None) -> str:
    return _snapshot(name, revision, [CARD]).name


def download(name: str, revision: str | None, choose: Callable[[Path, list[str]], list[str]]) -> list[Path]:
    """Fetch the files that `choose` picks, given the folder with the card and the data set's full listing."""
    # Any download caches the listing. Choosing from that, and not from the files at hand, keeps an offline
    # run from taking the one cached split for the only one.
    folder = _snapshot(name, revision, [CARD])
    try:
        listing = get_cached_repo_tree(name, repo_type="dataset", revision=folder.name)
    except errors.CachedRepoTreeNotFoundError as error:
        raise UserError(f"The cache has no file list for {name}. Load it once with the hub in reach.") from error
    files = choose(folder, [file.path for file in listing])
    _snapshot(name, folder.name, files)
    return [folder / file for file in files]


def _snapshot(name: str, revision: str | None, files: list[str]) -> Path:
    patterns = list(map(glob.escape, files))
    try:
        return Path(
            snapshot_download(
                name, repo_type="dataset", revision=revision, allow_patterns=patterns, tqdm_class=DownloadBar
            )
        )
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{name} has no branch, tag or commit '{revision}'.") from error
    except errors.GatedRepoError as error:
        raise UserError(f"{name} is gated. Accept its terms on the hub and set HF_TOKEN.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"'{name}' is not a file or folder here, and the hub has no such data set. If it is private, set HF_TOKEN."
        ) from error
    except (OSError, errors.HTTPError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"'{name}' is not a file or folder here, is not fully cached, and cannot be downloaded: {cause}"
        ) from error

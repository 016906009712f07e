"""The progress bar of downloads from the hub."""

from typing import Any

from huggingface_hub.utils.tqdm import tqdm


class DownloadBar(tqdm):
    """It appears only after a while, so that files which are in the cache print nothing."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2})

"""The configs and splits that a data set's card declares, as the `datasets` library resolves them.

That library is not asked for the rows. It would turn the label 007 of a CSV file into the number 7, and it needs the
network, or a second copy of the data, where a compute node has only the hub's cache.
"""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nvfp4_rl.errors import UserError
from nvfp4_rl.text import decoded

CARD = "README.md"

type SplitFiles = dict[str, dict[str, list[str]]]  # subset -> split -> relative file names


def declared_layout(card: Path, names: Sequence[str]) -> tuple[SplitFiles, str | None]:
    """Return what the card makes of these files, and its default config. Most folders declare nothing."""
    if not card.is_file() or b"\nconfigs:" not in (content := card.read_bytes()):
        return {}, None
    from datasets.data_files import DataFilesDict, get_data_patterns, sanitize_patterns  # slow
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    with tempfile.TemporaryDirectory() as scratch:
        # Empty files stand in for those that are not downloaded yet.
        folder = Path(scratch).resolve()
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
        try:
            configs = MetadataConfigs.from_dataset_card_data(DatasetCard(decoded(content)).data)
        except Exception as error:  # those of YAML, of the hub's client and of `datasets`
            raise UserError(f"the configs in {card} cannot be read: {error}") from None
        layout: SplitFiles = {}
        for config, keys in configs.items():
            base = str(folder / keys.get("data_dir", ""))
            for split, patterns in sanitize_patterns(keys.get("data_files") or get_data_patterns(base)).items():
                with suppress(FileNotFoundError):  # a local copy may have only some splits
                    files = DataFilesDict.from_patterns({split: patterns}, base)[split]
                    layout.setdefault(config, {})[str(split)] = [
                        Path(file).relative_to(folder).as_posix() for file in files
                    ]
    return layout, configs.get_default_config_name()

"""The supervised stages before RL, and their places in a run's folder."""

from typing import NamedTuple


class Stage(NamedTuple):
    key: str  # of its section in a recipe, and the name of its log
    title: str
    result: str  # the folder with the weights that it ends with

    @property
    def checkpoints(self) -> str:
        return f"{self.key}_checkpoints"

    @property
    def data_key(self) -> str:
        return f"{self.key}.data"


PRETRAINING = Stage("pretrain", "pretraining", "pretrained")
SFT = Stage("sft", "SFT", "finetuned")
STAGES = (PRETRAINING, SFT)

"""Short runs of the presets and stages, in real processes."""

import numpy as np
import pytest
import torch

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.paths import SHIPPED
from nvfp4_rl.data.chat import Chat, byte_tokenizer
from nvfp4_rl.data.corpus import load_corpus
from nvfp4_rl.errors import UserError
from tests import forked
from tests.processes import TINY, python_command, records, run

CHAT = Chat(byte_tokenizer(), frozenset({256}), template=False)


def test_every_preset_pretrains_and_reinforces(tmp_path):
    presets = sorted((SHIPPED / "precision").glob("*.yaml"))
    for preset in presets:
        text = (
            f"extends: [{TINY}, {preset}]\noutput_dir: {tmp_path / preset.stem}\nsteps: 2\nlaunch: {{device: auto}}\n"
        )
        (tmp_path / preset.name).write_text(text + f"pretrain: {{steps: 2, precision: {preset.stem}}}")
    program = "import sys, nvfp4_rl.commands.main as m; sys.exit(max(m.nvfp4_rl(['train', r]) for r in sys.argv[1:]))"
    run(python_command("-c", program, *(tmp_path / preset.name for preset in presets)))
    last = {preset.stem: records(tmp_path / preset.stem)[-1] for preset in presets}
    assert len({row["grad_norm"] for row in last.values()} - {0, None}) == 5
    assert {name for name, row in last.items() if row["logprob_gap_max"] > 0} == {"nvfp4_pretrain"}


def corpus_of(path):
    recipe = load_recipe(TINY, [f"pretrain.data={path}", "pretrain.sequence_length=3"])
    corpus = load_corpus(recipe.pretrain, recipe.seed, CHAT)
    return [corpus.sequence(number).tokens.tolist() for number in range(3)]


def test_pretraining_on_text_files(tmp_path):
    (tmp_path / "a.txt").write_text("abcd", encoding="utf-8-sig")
    (tmp_path / "b.jsonl").write_text('{"text": "ef"}\n\n{"text": "g"}\n')
    assert sorted(map(CHAT.tokenizer.decode, corpus_of(tmp_path))) == ["abcd", "d<|end|>ef", "f<|end|>g<|end|>"]
    (tmp_path / "b.jsonl").write_text('{"text": "ef"}\n{"txt": "g"}\n')
    with pytest.raises(UserError, match=r"b\.jsonl:2: expected a JSON object"):
        corpus_of(tmp_path)


def test_pretraining_on_megatrons_indexed_data(tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "data.bin"), dtype=np.uint16)
    for document in (range(4), range(4, 10)):
        builder.add_document(torch.tensor(document), [len(document)])
    builder.finalize(str(tmp_path / "data.idx"))
    assert sorted(corpus_of(tmp_path / "data.idx")) == [[0, 1, 2, 3], [3, 4, 5, 6], [6, 7, 8, 9]]


def test_evaluations_are_as_long_as_asked_and_log_what_was_cut_off(tmp_path):
    forked.train(tmp_path, "steps=1", "eval.max_tokens=20")
    assert records(tmp_path)[0]["response_length"] <= 6
    assert [(row["response_length"], row["truncated_share"]) for row in records(tmp_path, "eval")] == [(20, 1)] * 2

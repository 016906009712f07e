import logging

import numpy as np
import pytest
import torch

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.data import documents
from nvfp4_rl.data.corpus import load_corpus
from nvfp4_rl.data.released import document_reader
from nvfp4_rl.errors import UserError
from tests.data.files import PLAIN
from tests.processes import TINY


def corpus_of(path, **options):
    recipe = load_recipe(TINY, [f"pretrain.data={path}", "pretrain.sequence_length=3"])
    corpus = load_corpus(recipe.pretrain, recipe.seed, PLAIN, **options)
    return [corpus.texts(number)[0].tokens.tolist() for number in range(3)]


def test_pretraining_on_text_files(tmp_path):
    (tmp_path / "a.txt").write_text("abcd", encoding="utf-8-sig")
    (tmp_path / "b.jsonl").write_text('{"text": "ef"}\n\n{"text": "g"}\n')
    assert sorted(map(PLAIN.tokenizer.decode, corpus_of(tmp_path))) == ["abcd", "d<|end|>ef", "f<|end|>g<|end|>"]
    (tmp_path / "b.jsonl").write_text('{"text": "ef"}\n{"txt": "g"}\n')
    with pytest.raises(UserError, match=r"b\.jsonl: line 2: expected a string under 'text'"):
        corpus_of(tmp_path)


def test_only_what_is_meant_is_trained_on_and_the_files_are_listed(tmp_path, caplog):
    caplog.set_level(logging.INFO, logger="nvfp4_rl")
    (tmp_path / ".cache").mkdir()
    files = {"a.ndjson": '{"text": "a"}', "b.JSONL": '{"text": "b"}', "README.md": "no", ".cache/c.txt": "no"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert list(documents.documents(tmp_path)) == ["a", "b"]
    assert "pretraining on 2 files: a.ndjson, b.JSONL" in caplog.text
    assert "left out 1 other files: README.md" in caplog.text
    assert list(document_reader({"version": 1})(tmp_path)) == ["no", "no", '{"text": "a"}', '{"text": "b"}']


def test_a_long_text_is_tokenized_in_pieces_that_give_the_same_tokens(monkeypatch):
    text = "".join(f"the cat {number} sat,  and\n\nthe café sat too. " for number in range(400))
    tokenizer = PLAIN.tokenizer.train_new_from_iterator([[word] for word in text.split(" ")], vocab_size=300)
    expected = [*tokenizer.encode(text), tokenizer.eos_token_id]
    assert len(expected) < 0.8 * len(text)
    sizes = []

    def measuring(texts, **options):
        sizes.append(sum(map(len, texts)))
        return tokenizer(texts, **options)

    measuring.eos_token_id = tokenizer.eos_token_id
    monkeypatch.setattr(documents, "_PIECE_CHARACTERS", 50)
    assert documents.tokenized([text], measuring).tolist() == expected
    assert max(sizes) < len(text) / 3  # a tokenizer's memory goes with what it is given at once


def test_pretraining_on_megatrons_indexed_data(tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "data.bin"), dtype=np.uint16)
    for document in (range(4), range(4, 10)):
        builder.add_document(torch.tensor(document), [len(document)])
    builder.finalize(str(tmp_path / "data.idx"))
    assert sorted(corpus_of(tmp_path / "data.idx")) == [[0, 1, 2, 3], [3, 4, 5, 6], [6, 7, 8, 9]]

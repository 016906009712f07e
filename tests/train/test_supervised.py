"""SFT's loss and gradients against transformers'."""

from collections import Counter

import pytest
import torch

from nvfp4_rl.checkpoint.huggingface import load_huggingface
from nvfp4_rl.config.precision import BF16
from nvfp4_rl.config.recipe import Optimizer
from nvfp4_rl.data.demonstrations import demonstration_of
from nvfp4_rl.data.sft_corpus import texts_of
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.supervised import cross_entropy, weighted
from nvfp4_rl.train.trainer import Trainer
from tests.data.test_demonstrations import chat_with, said
from tests.helpers import assert_near
from tests.models import DENSE, QWEN3, blueprint_for, reference_model

CHAT = chat_with(
    "{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %}."
)
CHATS = [
    said("Hi", "Hello there"),
    said("2+2?", "4", "And times 3?", "That makes twelve"),
    said("A long question", "No"),
]


def loaded(world, config, folder):
    model = LanguageModel(blueprint_for(world, config, BF16, exact=False), world.pg_collection)
    load_huggingface(model, folder)
    return model


# Every token takes every expert, so that no rounding decides a route.
@pytest.mark.parametrize("config", [DENSE, QWEN3 | {"num_experts_per_tok": 4}], ids=["dense", "moe"])
def test_packed_chats_have_transformers_loss_and_gradients(world, tmp_path, config):
    config = config | {"vocab_size": 257}
    reference = reference_model(config)
    reference.save_pretrained(tmp_path / "weights")
    options = {"return_assistant_tokens_mask": True, "return_dict": True}
    encoded = [CHAT.tokenizer.apply_chat_template(messages, **options) for messages in CHATS]
    tokens, masks = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(each[key]) for each in encoded], batch_first=True)
        for key in ("input_ids", "assistant_masks")
    )
    expected = reference(tokens, labels=tokens.where(masks.bool(), -100)).loss
    expected.backward()
    for parameter in reference.parameters():
        parameter.data = parameter.grad
    reference.save_pretrained(tmp_path / "gradients")  # so that they get our names and layout

    model = loaded(world, config, tmp_path / "weights")
    texts = [text for each in CHATS for text in texts_of(demonstration_of({"messages": each}), CHAT, 100, Counter())]
    trainer = Trainer(model, MicroBatchRunner(world, micro_batch_tokens=60), Optimizer())
    loss = trainer.forward_backward(weighted(texts), cross_entropy, is_last=True)["loss"]
    assert loss == pytest.approx(expected.item(), rel=1e-3)
    gradients = loaded(world, config, tmp_path / "gradients")
    for parameter, gradient in zip(model.parameters(), gradients.parameters(), strict=True):
        assert_near(parameter.main_grad, gradient, 0.03)

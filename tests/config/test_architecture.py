import pytest

from nvfp4_rl.config.architecture import parse_architecture
from nvfp4_rl.errors import UserError
from tests.models import QWEN3


def test_old_and_new_config_keys_mean_the_same():
    old = parse_architecture(QWEN3 | {"rope_theta": 1e6, "rope_scaling": None})
    renamed = {
        "num_experts": None,
        "num_local_experts": 4,
        "rope_parameters": {"rope_theta": 1e6, "rope_type": "default"},
    }
    assert old.model_dump(exclude={"config"}) == parse_architecture(QWEN3 | renamed).model_dump(exclude={"config"})
    assert (old.experts, old.rope_theta) == (4, 1e6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "qwen3"}, "Did you mean 'qwen3_moe'"),
        ({"moe_intermediate_size": None}, "moe_intermediate_size: field required"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
    ],
)
def test_a_config_that_describes_no_model(change, message):
    with pytest.raises(UserError, match=message):
        parse_architecture(QWEN3 | change)

import math
import re

import pytest
import torch

from nvfp4_rl.commands.sensitivity import show_and_write
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.jobs.planning import model_spec
from nvfp4_rl.jobs.sensitivity import Findings, Trial
from nvfp4_rl.precision.budget import last_layers, most_harmed
from nvfp4_rl.precision.plan import resolve
from nvfp4_rl.train.divergence import Estimate
from nvfp4_rl.train.sensitivity import Harms
from tests import forked
from tests.processes import TINY


def quantized_by(recipe):
    return [choice.weight for choice in resolve(recipe.precision, model_spec(recipe)).quantized]


@pytest.fixture
def weights():
    """Of sizes 2, 1, 2 and 1."""
    return quantized_by(load_recipe("quickstart.yaml", ["precision.overrides=[]"]))


def test_a_budget_is_spent_on_the_most_harm_per_parameter(weights):
    harms = dict(zip(weights, [3.0, 0.1, 1.0, 2.0], strict=True))
    assert most_harmed(harms, 0.4, whole_layers=False) == [weights[3], weights[1]]
    assert most_harmed(harms, 0.5, whole_layers=False) == [weights[3], weights[0]]
    assert most_harmed(harms, 0.5, whole_layers=True) == weights[:2]


@pytest.mark.parametrize("share", ["5%", "15%", "50%"])
def test_the_rule_of_thumb_is_the_recipes_own(share):
    deep = "model.config.num_hidden_layers=24"
    weights = quantized_by(load_recipe("quickstart.yaml", [deep, "precision.overrides=[]"]))
    rule = f"precision.overrides=[{{layers: last {share}, format: bf16}}]"
    rest = quantized_by(load_recipe("quickstart.yaml", [deep, rule]))
    assert set(last_layers(weights, int(share[:-1]) / 100)) == set(weights) - set(rest)


@pytest.mark.parametrize(
    ("difference", "verdict"),
    [
        (Estimate(-0.02, 0.009), "The list leaves 20% less KL than `{layers: last 1, format: bf16}`"),
        (Estimate(-0.02, 0.011), "nothing to gain that these tokens can show"),
        (Estimate(-0.02, math.inf), "nothing to gain that these tokens can show"),
        (Estimate(0.02, 0.009), "nothing to gain: the list is worse"),
    ],
)
def test_the_file_holds_the_list_and_the_verdict(weights, tmp_path, capsys, difference, verdict):
    harms = Harms(dict.fromkeys(weights, torch.ones(2)), torch.ones(2))
    trials = [Trial(kept, Estimate(0.1, 0.01), difference) for kept in ([], weights[2:], [weights[3], weights[0]])]
    show_and_write(Findings(harms, 100, *trials, {}), False, tmp_path / "kept.yaml")
    assert verdict in capsys.readouterr().out
    assert verdict in (tmp_path / "kept.yaml").read_text()
    (tmp_path / "mine.yaml").write_text("extends: [recipes/quickstart.yaml, kept.yaml]")
    assert quantized_by(load_recipe(tmp_path / "mine.yaml")) == weights[1:3]


def test_a_budget_that_is_too_small_is_named(weights, tmp_path, capsys):
    harms = Harms(dict.fromkeys(weights, torch.ones(2)), torch.ones(2))
    trials = [Trial(kept, Estimate(0.1, 0.01), Estimate(0, 0.01)) for kept in ([], weights[2:], [])]
    show_and_write(Findings(harms, 100, *trials, {}), False, tmp_path / "kept.yaml")
    assert "nothing fits within --budget" in capsys.readouterr().out


@pytest.mark.long
def test_two_ranks_find_what_one_does(tmp_path):
    """A random model's first layer matters most, since the embeddings are small beside its output."""
    deep = "model.config.num_hidden_layers=4"
    forked.train(tmp_path / "run", deep, "steps=1")

    def findings(ranks):
        settings = [TINY, f"output_dir={tmp_path}/run", f"parallel.expert={ranks}", deep]
        options = ["--budget=25%", "--whole-layers", "--each-layer", "-o", tmp_path / f"{ranks}.yaml"]
        return forked.python("-m", "nvfp4_rl", "sensitivity", *settings, *options, ranks=ranks).stdout

    one, two = findings(1), findings(2)
    assert one[one.index("\nMeasured on") : one.index("Wrote")] in two
    assert float(re.search(r"Rank correlation: (.*)", one)[1]) >= 0.8
    assert "The list leaves" in one
    assert (tmp_path / "1.yaml").read_text().count("model.layers.0.") == 2


def test_two_layers_get_no_rank_correlation(weights, tmp_path, capsys):
    harms = Harms({weight: torch.full((2,), 1.0 + weight.layer) for weight in weights}, torch.ones(2))
    trials = [Trial(kept, Estimate(0.1, 0.01), Estimate(0, 0.01)) for kept in ([], weights[2:], [])]
    alone = {0: Estimate(0.1, 0.01), 1: Estimate(0.2, 0.01)}
    show_and_write(Findings(harms, 100, *trials, alone), False, tmp_path / "kept.yaml")
    output = capsys.readouterr().out
    assert "that layer alone" in output and "correlation" not in output

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import UserError

BASE = "extends: recipes/quickstart.yaml\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_text(text, *settings):
        (tmp_path / "my.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe("my.yaml", settings)

    return load_text


def test_precedence_is_defaults_then_bases_in_order_then_the_file_then_settings(load, tmp_path):
    (tmp_path / "a.yaml").write_text(BASE + "seed: 2\nsteps: 2\nrollout: {prompts: 2, samples: 2}")
    (tmp_path / "b.yaml").write_text("steps: 3\nrollout: {prompts: 3, samples: 3}")
    recipe = load("extends: [a.yaml, b.yaml]\nrollout: {prompts: 4, samples: 4}", "rollout.samples=5")
    assert (recipe.seed, recipe.steps, recipe.rollout.prompts, recipe.rollout.samples) == (2, 3, 4, 5)
    assert (recipe.rollout.max_tokens, recipe.rollout.temperature) == (6, 1.0)
    assert (recipe.pretrain.optimizer.schedule, recipe.optimizer.schedule) == ("cosine", "constant")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_type_it(load, encoding):
    text = BASE + (
        "steps: 3e3\nseed: 010\noptimizer: {lr: 1e-6}\nrollout: {exact: off, max_tokens: 1_000}\n"
        "precision: {four_over_six: off}\nlaunch: {slurm: {time: 4:00:00, account: 007, partition: no}}\n"
        "data: {chat_template_kwargs: {enable_thinking: off, budget: 1e3, word: 'off'}}\n"
    )
    recipe = load(text.replace("\n", "\r\n").encode(encoding))
    assert (recipe.steps, recipe.seed, recipe.optimizer.lr, recipe.rollout.max_tokens) == (3000, 10, 1e-6, 1000)
    assert (recipe.rollout.exact, recipe.precision.four_over_six) == (False, "none")
    slurm = recipe.launch.slurm
    assert (slurm.time, slurm.account, slurm.partition) == ("4:00:00", "007", "no")
    assert recipe.data.chat_template_kwargs == {"enable_thinking": False, "budget": 1000, "word": "off"}


def test_a_preset_replaces_the_section_and_later_keys_refine_it(load):
    recipe = load(BASE, "precision=fp8", "precision.backward=original", "rollout.precision=nvfp4_rl")
    assert (recipe.precision.experts, recipe.precision.backward, recipe.precision.overrides) == ("fp8", "original", [])
    assert recipe.rollout.precision == load(BASE).precision


def test_anchors_and_merges(load):
    recipe = load(BASE + "optimizer: &adam {lr: 0.5, eps: 0.25}\npretrain: {optimizer: {<<: *adam, lr: 2}}")
    assert (recipe.pretrain.optimizer.lr, recipe.pretrain.optimizer.eps) == (2, 0.25)


def test_paths_are_found_in_the_working_folder_or_beside_the_recipe(load, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/base.yaml").write_text(BASE + "data: {path: train.jsonl}")
    (tmp_path / "project/train.jsonl").touch()
    (tmp_path / "test.jsonl").touch()
    recipe = load("extends: project/base.yaml", "data.eval_path=test.jsonl", "output_dir=out", "model.path=a/b")
    assert (recipe.data.path, recipe.data.eval_path) == (f"{tmp_path}/project/train.jsonl", f"{tmp_path}/test.jsonl")
    assert (recipe.output_dir, recipe.model.path) == (f"{tmp_path}/out", "a/b")


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("rollout:\n  sampels: 4", [], "my.yaml:3: rollout.sampels: unknown key. Did you mean 'samples'?"),
        ("lr: 1", [], "my.yaml:2: lr: unknown key. Did you mean 'optimizer.lr'?"),
        ("optimizer.lr: 1", [], "dots are for the command line"),
        ("steps: 1\nsteps: 2", [], "my.yaml:3: steps: repeated key; line 2 sets it too."),
        ("steps: many", [], "my.yaml:2: steps: should be a valid integer, not 'many'."),
        ("steps: true", [], "steps: should be a valid integer"),
        ("optimizer: {lr: .nan}", [], "optimizer.lr: should be a valid number"),
        ("rollout: 4", [], "rollout: expected a mapping"),
        ("precision: {experts: nvpf4}", [], "not 'nvpf4'. Did you mean 'nvfp4'?"),
        (
            "precision: {overrides: [{layer: 3, format: bf16}]}",
            [],
            "overrides[0].layer: unknown key. Did you mean 'layers'?",
        ),
        ("precision: {overrides: [{layers: top 3, format: bf16}]}", [], "expected layers such as"),
        ("rollout: {top_k: 513}", [], "less than or equal to 512"),
        ("parallel: {tensor: 2}", [], "changes the order of sums"),
        ("steps: [1", [], "not valid YAML"),
        ("data: {path: 'generated:sums'}", [], "no such task: generated:sums. There are generated:addition, "),
        ("data: {path: my.jsonl}", [], "my.yaml:2: data.path: no such file or folder: my.jsonl."),
        ("", ["optimiser.lr=1"], "command line: optimiser: unknown key. Did you mean 'optimizer'?"),
        ("", ["steps"], "not of the form key=value"),
        ("", ["precision=nvfp4"], "no preset 'nvfp4'"),
    ],
)
def test_one_clear_message(load, text, settings, message):
    with pytest.raises(UserError) as error:
        load(BASE + text, *settings)
    assert message in str(error.value)
    assert "\n" not in str(error.value)


def test_a_missing_base_names_its_neighbour(load):
    with pytest.raises(UserError, match=r"my.yaml:1: extends: no such file.*Did you mean 'nvfp4_rl.yaml'"):
        load("extends: precision/nvfp4rl.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: my.yaml", "in a circle"),
        ("precision: my.yaml", "in a circle"),
        ("a: &a [*a]", "32 levels"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30)), "20,000 values"),
        ("a: " + "[" * 5000, "not valid YAML"),
        ("#" * 2**20 + "\n", "at most 1 MiB"),
    ],
    ids=["cycle", "preset-cycle", "self-alias", "alias-bomb", "deep", "large"],
)
def test_limits(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_the_depth_of_extends_is_limited(load, tmp_path):
    for level in range(12):
        (tmp_path / f"{level}.yaml").write_text(f"extends: {level + 1}.yaml")
    with pytest.raises(UserError, match="more than 8 levels"):
        load("extends: 0.yaml")


@given(st.text(min_size=1).filter(lambda text: text.lstrip()[:1] not in "[{\"'" and text not in ("null", "~")))
def test_text_on_the_command_line_stays_text(text):
    recipe = load_recipe("quickstart.yaml", [f"data.instruction={text}"])
    assert recipe.data.instruction == text
    assert Recipe.model_validate(recipe.model_dump(mode="json")).model_dump() == recipe.model_dump()


def test_the_later_of_two_settings_wins():
    assert load_recipe("quickstart.yaml", ["steps=1", "seed=3", "steps=2"]).steps == 2


def test_a_recipe_without_precision_gets_the_method(tmp_path):
    bare = "output_dir: x\nsteps: 1\nmodel: {path: a/b}\ndata: {path: generated:nim}\n"
    (tmp_path / "bare.yaml").write_text(bare)
    (tmp_path / "own.yaml").write_text(bare + "precision: {experts: fp8}")
    assert load_recipe(tmp_path / "bare.yaml").precision == load_recipe("quickstart.yaml").precision
    assert load_recipe(tmp_path / "bare.yaml", ["precision.activations=bf16"]).precision.overrides
    assert load_recipe(tmp_path / "own.yaml").precision.overrides == []


@pytest.mark.parametrize("use", ["*text", "{*text : 1}"])
def test_aliases_cannot_blow_up_a_long_text(tmp_path, use):
    (tmp_path / "my.yaml").write_text(f"a: &text {'x' * 500_000}\nb: [{', '.join([use] * 5000)}]")
    with pytest.raises(UserError, match="counting what aliases expand to"):
        load_recipe(tmp_path / "my.yaml")

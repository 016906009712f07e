import json
import shutil
from html.parser import HTMLParser
from statistics import fmean, stdev

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nvfp4_rl.commands.main import nvfp4_rl
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.jobs.records import track_metrics
from tests.forked import train
from tests.processes import TINY, records

HOSTILE = '</td><script>alert(1)</script><img src="https://example.com/x"> {{ 7 * 7 }} $x^$ &amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts += [data.strip()] * bool(data.strip())

    def after(self, text, count):
        start = self.texts.index(text) + 1
        return self.texts[start : start + count]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("runs") / "first", "pretrain.steps=2")
    return folder


def test_a_finished_run_beside_one_in_progress(finished, tmp_path):
    other = shutil.copytree(finished, finished.with_name("<b>other"))
    (other / "recipe.yaml").write_text((finished / "recipe.yaml").read_text().replace("seed: 1", "seed: 7"))
    spike = records(finished)[0] | {"grad_norm": 123.0, "spike": {"lm_head": 120.0}, "logprob_gap_max": None}
    spike |= {"memory_gib_train": 70.0, "quantization_kl": 0.1, f"reward/{HOSTILE}": 0.5}
    (other / "metrics.jsonl").write_text(json.dumps(spike) + '\n{"step": 2, "rew')
    (other / "episodes.jsonl").write_text(json.dumps(records(finished, "episodes")[0] | {"response": HOSTILE}) + "\n")

    assert nvfp4_rl(["report", str(finished), str(other), "-o", str(tmp_path / "report.html")]) == 0
    page = Page(tmp_path / "report.html")
    assert page.after("first", 2) == ["4 of 4", f"{sum(row['reward'] for row in records(finished)) / 4:.3f}"]
    assert page.after("<b>other", 1) == ["1 of 4"]
    assert page.after("Key", 6) == ["first", "<b>other", "seed", "1", "7", "Precision"]
    assert page.after("Largest parts", 3) == ["1", "123", "lm_head"]
    assert page.after("mlp.experts.down_proj", 2) == ["0", "nvfp4"]
    assert HOSTILE in page.texts
    titles = ["Entropy", "Response length", "Truncated share", "Clipped share", "Seconds in each phase: first"]
    assert {*titles, "weight update", "GPU memory in GiB: <b>other", f"Field {HOSTILE}"} <= set(page.texts)
    assert "KL from the unquantized weights" in page.texts
    assert "GPU memory in GiB: first" not in page.texts
    assert not {"script", "img", "link", "b"} & set(page.tags)


def test_groups_stand_side_by_side_with_the_best_first(finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    saved = records(run / "groups", "step_00000004")
    assert sorted(path.stem for path in (run / "groups").iterdir()) == ["step_00000001", "step_00000004"]
    for group in (saved[:4], saved[4:]):
        rewards = [each["reward"] for each in group]
        expected = [(reward - fmean(rewards)) / (stdev(rewards) or 1) for reward in rewards]
        assert [each["advantage"] for each in group] == pytest.approx(expected, abs=1e-4)
    made_up = [saved[0] | {"advantage": value, "response": text} for value, text in [(-1, "worse"), (1, HOSTILE)]]
    (run / "groups/step_00000004.jsonl").write_text("".join(json.dumps(each) + "\n" for each in made_up))
    shutil.copy(run / "groups/step_00000004.jsonl", run / "groups/step_00000009.jsonl")  # of steps that were lost
    assert nvfp4_rl(["report", str(run), "-o", str(tmp_path / "report.html")]) == 0
    page = Page(tmp_path / "report.html")
    assert page.texts.index(HOSTILE) < page.texts.index("worse")
    assert [text for text in page.texts if ": step" in text] == ["run: step 4", "run: step 1"]
    assert "Share of 4-bit codes that a step changed" in page.texts and "script" not in page.tags


def test_a_page_follows_its_run_and_stops_reloading_at_the_end(finished, tmp_path, monkeypatch):
    run, page = shutil.copytree(finished, tmp_path / "run"), tmp_path / "report.html"
    for log in run.glob("*.jsonl"):
        log.unlink()
    seen = []

    def sleep(_):
        seen.append((Page(page).after("run", 1), "refresh" in page.read_text()))
        shutil.copy(finished / "metrics.jsonl", run)
        if len(seen) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("time.sleep", sleep)
    assert nvfp4_rl(["report", str(run), "-o", str(page), "--follow"]) == 0
    assert seen == [(["0 of 4"], True), (["4 of 4"], True)]
    assert "refresh" not in page.read_text()


def test_a_run_that_has_only_begun(finished, tmp_path):
    begun = shutil.copytree(finished, tmp_path / "begun", ignore=shutil.ignore_patterns("*.jsonl"))
    assert nvfp4_rl(["report", str(begun), "-o", str(tmp_path / "report.html")]) == 0
    assert "No step has finished yet." in Page(tmp_path / "report.html").texts


def test_what_is_no_run_is_named(finished, tmp_path, capsys):
    assert nvfp4_rl(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 2
    assert "has no recipe.yaml" in capsys.readouterr().err
    broken = shutil.copytree(finished, tmp_path / "broken")
    (broken / "eval.jsonl").write_text("oops\n")
    assert nvfp4_rl(["report", str(broken), "-o", str(tmp_path / "report.html")]) == 2
    assert "eval.jsonl:1: this line is not JSON" in capsys.readouterr().err


def scalars(folder, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def test_tensorboard_has_the_metrics(finished):
    for stage, tag, log in [
        ("rl", "rl/loss", "metrics"),
        ("rl", "eval/accuracy", "eval"),
        ("pretrain", "pretrain/loss", "pretrain"),
    ]:
        expected = [(row["step"], pytest.approx(row[tag.split("/")[1]])) for row in records(finished, log)]
        assert scalars(finished / "tensorboard" / stage, tag) == expected


def test_trackers_go_on_after_a_crash(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    recipe = load_recipe(TINY, [f"output_dir={tmp_path}", "logging.wandb_project=test"])
    for done, rewards in [(0, [0.125, 0.25]), (1, [0.375, 0.625])]:
        with track_metrics(recipe, "rl", done, writer=True) as track:
            for step, reward in enumerate(rewards, done + 1):
                track("rl", step, {"reward": reward, "spike": None})
    assert scalars(tmp_path / "tensorboard/rl", "rl/reward") == [(1, 0.125), (2, 0.375), (3, 0.625)]
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    assert all(text in files[-1].read_bytes() for text in (b"rl/reward", b"0.625"))

"""The real hub client, against a server on the loopback interface."""

import json
import time

import pytest
from huggingface_hub import constants

from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.errors import UserError
from tests.data.files import load
from tests.hub_server import serving

FILES = {"README.md": b"# Sums"} | {
    f"{subset}/{split}-00000.jsonl": json.dumps({"question": f"{subset} {split}", "answer": "7"}).encode()
    for subset in ("main", "socratic")
    for split in ("train", "test")
}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with serving() as server:
        server.push("school/sums", FILES)
        # The client reads its environment once, on import.
        settings = {
            "ENDPOINT": server.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield server


def test_only_the_chosen_subset_and_split_are_downloaded(hub):
    assert load("school/sums", subset="socratic", evaluating=True) == [Problem("socratic test", "7")]
    assert hub.fetched == {"README.md", "socratic/test-00000.jsonl"}


def test_the_main_subset_is_the_default_with_a_notice(caplog):
    assert load("school/sums") == [Problem("main train", "7")]
    assert "has the subsets main, socratic. Using main" in caplog.text


@pytest.mark.parametrize("outage", ["server down", "offline mode"])
def test_the_cache_serves_what_it_has_and_never_another_split(hub, monkeypatch, outage):
    load("school/sums")
    hub.is_down = True
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's retries
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline mode")
    assert load("school/sums") == [Problem("main train", "7")]
    with pytest.raises(UserError, match="is not fully cached, and cannot be downloaded"):
        load("school/sums", evaluating=True)


@pytest.mark.parametrize(("name", "cause"), [("school/typo", "no such data set"), ("school/gated", "is gated")])
def test_a_refusal_names_the_cause(name, cause):
    with pytest.raises(UserError, match=cause):
        load(name)


def test_a_revision_that_does_not_exist_is_named():
    with pytest.raises(UserError, match="school/sums has no branch, tag or commit 'v9'"):
        load("school/sums", revision="v9")

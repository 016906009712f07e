"""Decides which columns hold the prompt and the answer."""

from collections.abc import Sequence

from nvfp4_rl.errors import UserError, did_you_mean

# The first group with a match decides. Several matches within a group must agree on every row.
PROMPT_NAMES = [("prompt",), ("messages", "problem", "question")]
# `solution` comes last because it is often worked text beside a short answer.
ANSWER_NAMES = [("reward_model.ground_truth",), ("final_answer",), ("answer", "label", "ground_truth"), ("solution",)]


def choose_columns(names: Sequence[str], prompt: str | None, answer: str | None) -> dict[str, list[str]]:
    """Return the file's own names for the prompt and the answer, recognizing those not given."""
    prompts = _choose(names, "prompt", prompt, PROMPT_NAMES)
    answers = _choose(names, "answer", answer, ANSWER_NAMES)
    if shared := set(prompts) & set(answers):
        raise UserError(f"'{shared.pop()}' cannot be both data.prompt_column and data.answer_column.")
    return {"prompt": prompts, "answer": answers}


def _choose(names: Sequence[str], role: str, requested: str | None, known: list[tuple[str, ...]]) -> list[str]:
    if requested is not None and requested in names:
        return [requested]
    for group in known if requested is None else [(_fold(requested),)]:
        if matches := [name for name in names if _fold(name) in group]:
            return matches
    if requested is None:
        raise UserError(f"no {role} column among {_listed(names)}. Name it with data.{role}_column.")
    raise UserError(
        f"data.{role}_column is '{requested}', but the columns are {_listed(names)}." + did_you_mean(requested, names)
    )


def _fold(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.60}" for name in names) or "none"

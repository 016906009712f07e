"""vLLM's route from tokens to tokens, which `verifiers` trains through."""

from typing import Annotated, Literal

from pydantic import Field

from nvfp4_rl.endpoint.chat_completions import usage
from nvfp4_rl.endpoint.dialect import Dialect, Json, Positive, Samples, Sampling, StopStrings
from nvfp4_rl.endpoint.queries import Choice, Outcome, Query


class _Settings(Sampling):
    n: Samples | None = None
    max_tokens: Positive | None = None
    stop: StopStrings | None = None
    stop_token_ids: list[int] | None = None
    seed: int | None = None
    structured_outputs: Json | None = None


class Generate(Dialect):
    token_ids: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
    sampling_params: _Settings = _Settings()
    stream: Literal[False] | None = None
    features: None = None  # of images

    def query(self) -> Query:
        settings = self.sampling_params
        return Query(
            tokens=self.token_ids,
            samples=settings.n or 1,
            max_tokens=settings.max_tokens,
            stop_strings=settings.stop or (),
            stop_tokens=frozenset(settings.stop_token_ids or ()),
            sampling=settings.given_sampling(),
            seed=settings.seed,
            constraint="structured_outputs" if settings.structured_outputs else None,
        )

    def response(self, outcome: Outcome) -> Json:
        choices = [{"index": index, **_choice(choice)} for index, choice in enumerate(outcome.choices)]
        return {"request_id": self._id, "model": self.model, "choices": choices, "usage": usage(outcome)}


def _choice(choice: Choice) -> Json:
    drawn = zip(choice.tokens, choice.logprobs, strict=True)
    return {
        "token_ids": choice.tokens,
        "logprobs": {"content": [{"token": f"token_id:{token}", "logprob": logprob} for token, logprob in drawn]},
        "finish_reason": "length" if choice.truncated else "stop",
    }

"""What the dialects share. A request is parsed into an object that then writes its own response."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any
from uuid import uuid4

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr

from nvfp4_rl.endpoint.queries import Outcome, Query, Refusal

type Json = dict[str, Any]

Positive = Annotated[int, Field(ge=1)]
Samples = Annotated[int, Field(ge=1, le=128)]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=16),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    AfterValidator(lambda texts: list(filter(None, texts))),
]


class Part(BaseModel):
    """Keys that it does not know are passed over, since clients send many that only a hosted service has a use for."""

    model_config = ConfigDict(allow_inf_nan=False)


class Sampling(Part):
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None

    def given_sampling(self) -> Json:
        return self.model_dump(include=set(Sampling.model_fields), exclude_none=True)


class Dialect(Part, ABC):
    model: str = "policy"  # any name will do, and is given back

    _id: str = PrivateAttr(default_factory=lambda: uuid4().hex)

    @abstractmethod
    def query(self) -> Query: ...

    @abstractmethod
    def response(self, outcome: Outcome) -> Json: ...

    def events(self, earlier: Outcome | None, outcome: Outcome) -> Iterator[str]:
        """Yield the server-sent events that bring a stream from `earlier` to `outcome`."""
        raise NotImplementedError

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}}

    @classmethod
    def error_event(cls, refusal: Refusal) -> str:
        return event(cls.error(refusal))


def event(data: Json, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


def cannot_continue() -> Refusal:
    return Refusal("The policy cannot go on with a last message from the assistant. It writes a reply of its own.")

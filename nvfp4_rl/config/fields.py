"""The building blocks of the recipe's schema."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from nvfp4_rl.config.yaml_text import Unquoted, guess_types

GIB = 1 << 30  # the unit of every size of memory in a recipe or a message


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def whole_number(value: Any) -> Any:
    number = guess_types(Unquoted(value) if isinstance(value, str) else value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


Whole = BeforeValidator(whole_number)
Count = Annotated[int, Field(ge=0, strict=True), Whole]
Positive = Annotated[int, Field(ge=1, strict=True), Whole]
Amount = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Untyped = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else guess_types(value))]

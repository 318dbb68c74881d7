"""The base classes and the types of values that every section of a config is built from, also in tasks and losses."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, model_validator

Share = Annotated[float, Field(ge=0, le=1)]
FLOAT32 = 3e38  # about the most that a tensor can be multiplied by, or clamped to
Factor = Annotated[float, Field(ge=0, le=FLOAT32)]
PositiveFactor = Annotated[float, Field(gt=0, le=FLOAT32)]
Count = Annotated[int, Field(gt=0, le=1 << 62)]  # within an index
Interval = Annotated[NonNegativeInt, BeforeValidator(lambda value: 0 if value is None else value)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class Shorthand(Section):
    """A section for whose first key a bare string can stand."""

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return {next(iter(cls.model_fields)): value} if isinstance(value, str) else value

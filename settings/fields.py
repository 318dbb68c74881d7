"""The base classes and the types of values that every section of a config is built from, also in tasks and losses."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, model_validator

FLOAT32 = 3e38  # about the largest number that an fp32 tensor can be multiplied by, or clamped to

Share = Annotated[float, Field(ge=0, le=1)]
Factor = Annotated[float, Field(ge=0, le=FLOAT32)]
PositiveFactor = Annotated[float, Field(gt=0, le=FLOAT32)]
Count = Annotated[int, Field(gt=0, le=1 << 62)]  # It fits in a 64-bit index.
Interval = Annotated[NonNegativeInt, BeforeValidator(lambda value: 0 if value is None else value)]  # Null means 0.
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    """The base class of every section of a config. It refuses unknown keys, values of the wrong type, inf and NaN.

    The docstring under a field becomes that key's entry in docs/config.md.
    """

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class Shorthand(Section):
    """A section that may also be given as a bare string, which then is the value of its first key."""

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        """Before validation, turn a bare string into {the class's first field: string}. Other values pass unchanged."""
        if not isinstance(value, str):
            return value
        first_key = next(iter(cls.model_fields))
        return {first_key: value}

"""Output formats, as the three APIs spell them."""

from typing import Literal

from msgspec import Struct

from ..errors import invalid
from ..processing.task import Constraint, Json


class NamedSchema(Struct, frozen=True):
    schema: Json | None = None


class ResponseFormat(Struct, frozen=True):
    """Chat completions nest the schema under `json_schema`; Responses and Anthropic do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Json | None = None

    def constraint(self) -> Constraint | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "text":
            return None
        if self.type == "json_schema" and schema is None:
            raise invalid("An output format of type json_schema needs a schema", "response_format")
        return Constraint(json_object=True) if schema is None else Constraint(json=schema)

"""Gives a pydantic model's JSON schema, and validates an answer with the model itself.

pydantic's own schema is wrong about some fields. It asks a time zone of a `NaiveDatetime`, which
the model then rejects, and it lets a `Decimal` be any text. The schema here says what the model
takes.
"""

import json
import re
from typing import Any

from pydantic import PydanticUserError, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from dllm_fast.decoding.schemas.formats import DATE, HEX, MINUTE, SCHEME, SECOND, ZONE
from dllm_fast.decoding.schemas.reading import Json

_DECIMAL = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
_AMOUNT = r"[0-9]+(\.[0-9]+)?"
# The formats that pydantic reads more freely than JSON Schema does, or that are its own.
_FORMATS = {
    "uri": rf"{SCHEME}[^\x00-\x1f]+",
    "email": r"[^@\s]+@[^@\s]+\.[^@\s]+",
    "duration": f"-?P(({_AMOUNT}[YMWD])+|({_AMOUNT}[YMWD])*T({_AMOUNT}[HMS])+)",
    **{
        f"uuid{n}": f"{HEX}{{8}}-{HEX}{{4}}-{n}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}"
        for n in range(1, 9)
    },
}


def _time(core: Any) -> str:
    """Return the pattern of a time of day, with a zone as far as the field allows one."""
    zones = {None: f"{ZONE}?", "naive": ""}
    return f"{MINUTE}({SECOND})?{zones.get(core.get('tz_constraint'), ZONE)}"


class _AsValidated(GenerateJsonSchema):
    def time_schema(self, schema: Any) -> Json:
        return {"type": "string", "pattern": f"^{_time(schema)}$"}

    def datetime_schema(self, schema: Any) -> Json:
        optional = "?" if schema.get("tz_constraint") in (None, "naive") else ""
        return {"type": "string", "pattern": f"^{DATE}([Tt ]{_time(schema)}){optional}$"}

    def decimal_schema(self, schema: Any) -> Json:
        forms = super().decimal_schema(schema)
        for form in forms.get("anyOf", [forms]):
            if form.get("type") == "string":
                form["pattern"] = _DECIMAL
        return forms

    def str_schema(self, schema: Any) -> Json:
        node = super().str_schema(schema)
        if getattr(schema.get("pattern"), "flags", 0) & ~(re.UNICODE | re.ASCII):
            node.pop("pattern", None)  # it has lost its flags, so the model alone checks it
        return node

    def dict_schema(self, schema: Any) -> Json:
        node = super().dict_schema(schema)
        if schema.get("keys_schema", {}).get("type") == "int":
            node["propertyNames"] = {"pattern": "^-?[0-9]+$"}
        elif reference := node.get("propertyNames", {}).get("$ref"):
            keys = self.get_schema_from_definitions(reference) or {}
            if "enum" in keys:  # a key is text, even if it stands for a member of an `IntEnum`
                node["propertyNames"] = {"enum": [*map(str, keys["enum"])]}
        return node

    def tagged_union_schema(self, schema: Any) -> Json:
        """Require the tag, which a union needs even where the tag has a default."""
        union = super().tagged_union_schema(schema)
        if "discriminator" in union:
            union["required"] = [union["discriminator"]["propertyName"]]
        return union

    def generate_inner(self, schema: Any) -> Json:
        node = super().generate_inner(schema)
        if isinstance(name := node.get("format"), str) and name in _FORMATS:
            del node["format"]
            node.setdefault("pattern", f"^{_FORMATS[name]}$")
        return node


def schema_of(model: Any) -> Json:
    try:
        schema = model.model_json_schema(schema_generator=_AsValidated)
    except PydanticUserError as error:
        raise ValueError(f"schema {model.__name__} has no JSON schema: {error.message}") from None
    return json.loads(json.dumps(schema), parse_constant=str)  # a default may be infinite


def validated(model: Any, text: str) -> Any:
    """Return the model's instance, or raise a `ValueError` that says why there is none."""
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        path = "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in first["loc"])
        raise ValueError(f"at ${path:.200}: {first['msg']:.300}") from None
    except Exception as error:  # pydantic passes on what a user's validator raises, as a KeyError
        raise ValueError(f"a validator raised {type(error).__name__}: {error!s:.300}") from None

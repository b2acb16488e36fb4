"""Schemas that the real pydantic generates, given as its models and as their JSON schemas."""

import datetime
import enum
import ipaddress
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Union
from uuid import UUID

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.decoding.schemas.support import answer, grammar

ID = "3f2b8c1e-5a47-4d09-9b6e-0c1d2e3f4a5b"


class Colour(enum.Enum):
    RED = "rød"
    BLUE = "blå"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Parcel(BaseModel):
    way: Literal["parcel"] = "parcel"
    grams: int


class Box(BaseModel):
    way: Literal["box"] = "box"
    holds: Annotated[Union[Parcel, "Box"], Field(discriminator="way")]


def row_of(kind):
    return pydantic.create_model("Row", cell=(kind, ...))


def spelled(value):
    return json.dumps({"cell": value})


FIELDS = [
    (set[str], ["red", "tan"]),
    (frozenset[int], [2, 1]),
    (tuple[int, str], [1, "a"]),
    (dict[Literal["in", "out"], int], {"out": 3}),
    (dict[Colour, list[float]], {"blå": [1e-05, 2.5]}),
    (dict[str, Any], {"a": [None, {}]}),
    (Path, "notes/may.txt"),
    (UUID, ID),
    (pydantic.UUID4, ID),
    (Decimal, "4.20"),
    (Annotated[Decimal, Field(max_digits=4, decimal_places=2)], "4.20"),
    (datetime.date, "2031-05-06"),
    (datetime.timedelta, "P1DT2H"),
    (pydantic.AwareDatetime, "2031-05-06T09:30:00+02:00"),
    (pydantic.HttpUrl, "https://example.org/a?b=c"),
    (pydantic.IPvAnyAddress, "::1"),
    (ipaddress.IPv4Network, "10.0.0.0/8"),
    (pydantic.SecretStr, "a"),
    (pydantic.Json[list[int]], "[1]"),
    (bytes, "a"),
    (Annotated[float, Field(gt=0, multiple_of=0.25)], 1.75),
    (Annotated[str, Field(pattern=r'^[^"]+$', max_length=4)], "Köln"),
    (Colour | None, "rød"),
    (Box, {"way": "box", "holds": {"way": "box", "holds": {"grams": 2, "way": "parcel"}}}),
]
# pydantic takes these, although its own JSON schema doesn't.
BEYOND_ITS_SCHEMA = [
    (pydantic.NaiveDatetime, "2031-05-06T09:30:00"),
    (datetime.datetime, "2031-05-06 09:30"),
    (datetime.time, "09:30:00"),
    (datetime.timedelta, "-PT1.5S"),
    (pydantic.HttpUrl, "https://example.org/Köln"),
    (Annotated[str, Field(pattern=r"^\w+$")], "Köln"),
    (Annotated[str, Field(pattern=r"^[^\W\d_]+$")], "Köln"),
    (Annotated[str, Field(pattern=r"^\W$")], "€"),
    (Annotated[str, Field(pattern=re.compile("^[a-z]+$", re.IGNORECASE))], "Bonn"),
    (dict[Level, str], {"2": "a"}),
]


@pytest.mark.parametrize(("kind", "value"), FIELDS + BEYOND_ITS_SCHEMA, ids=lambda x: str(x)[:24])
def test_parsed_is_the_instance_of_what_the_model_wrote(kind, value):
    row = row_of(kind)
    assert answer(row, spelled(value)).parsed == row.model_validate_json(spelled(value))


@pytest.mark.parametrize(("kind", "value"), FIELDS, ids=lambda x: str(x)[:24])
def test_the_json_schema_that_a_client_would_send_takes_the_same_value(kind, value):
    schema = row_of(kind).model_json_schema()
    jsonschema.validate({"cell": value}, schema)
    compiled = grammar(schema)
    assert compiled.matches(spelled(value))
    assert compiled.shape.parse(spelled(value)) == {"cell": value}


@pytest.mark.parametrize(
    ("kind", "rejected", "taken"),
    [
        (Decimal, "$4.20", "4.20"),
        (pydantic.NaiveDatetime, "2031-05-06T09:30:00Z", "2031-05-06T09:30:00"),
        (pydantic.AwareDatetime, "2031-05-06T09:30:00", "2031-05-06T09:30:00Z"),
        (pydantic.UUID4, ID.replace("-4d", "-1d"), ID),
        (dict[int, str], {"one": "a"}, {"1": "a"}),
        (Box, {"holds": {"grams": 2}}, {"holds": {"grams": 2, "way": "parcel"}}),
    ],
    ids=range(6),
)
def test_the_grammar_leads_away_from_what_pydantic_rejects(kind, rejected, taken):
    row = row_of(kind)
    with pytest.raises(pydantic.ValidationError):
        row.model_validate_json(spelled(rejected))
    wanted = row.model_validate_json(spelled(taken))
    assert answer(row, spelled(rejected), spelled(taken)).parsed == wanted


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        (lambda x: int("odd"), "at $.cell[0]: Value error, invalid literal"),
        (lambda x: {}[x], "a validator raised KeyError: 3"),
    ],
)
def test_a_models_own_validator_has_the_last_word(check, cause):
    failed = answer(row_of(list[Annotated[int, pydantic.AfterValidator(check)]]), spelled([3]))
    assert (failed.parsed, failed.parse_error[: len(cause)]) == (None, cause)


def test_a_model_that_has_no_json_schema_is_refused():
    class Opaque(BaseModel, arbitrary_types_allowed=True):
        cell: range

    with pytest.raises(ValueError, match=r"schema Opaque has no JSON schema: .*range"):
        grammar(Opaque)

"""A schema's grammar, and answers under it from a model that has a text in mind."""

from dllm_fast import route
from dllm_fast.routing.options import Options
from dllm_fast.routing.resolve import resolve
from tests.scripted import wishing
from tests.support import tiny

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def grammar(schema):
    return resolve(tiny(), "q", (), Options.read(gen_length=4, schema=schema)).grammar


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def answer(schema, *wishes, examples=(), gen_length=128):
    model = wishing(tiny(), *wishes)
    return route(model, "q", examples, gen_length, schema=schema, positions=[-1]).winner

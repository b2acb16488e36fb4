"""Draws a schema together with a value that is valid under it, and a spelling of that value."""

import json
from fractions import Fraction

LETTERS = "ab Z09_-./\\\"'<&{}[]:,$^*\n\t\x01\x7fäß€世😀"
PATTERNS = {
    '^[^"]*$': ["a\\b", "é\n"],
    r"^[^<>:\"/\\|?*]+$": ["a b.txt", "ö"],
    r"^\d{3}-\w+$": ["123-a_B"],
    r"^[\w.-]+/(a|é){1,2}$": ["x.y/aé", "-/é"],
    r'"\\': ['a"\\b'],
    r"^([\u00e0-\u00ff]|😀)+\s?$": ["é😀\n", "ÿ "],
}
FORMATS = {
    "date": "2024-02-29",
    "email": "a.b+c@example.org",
    "ipv4": "10.0.0.255",
    "ipv6": "2001:db8::1",
    "uuid": "3f2b8c1e-5a47-4d09-9b6e-0c1d2e3f4a5b",
}


def text(rng, most=4):
    return "".join(rng.choices(LETTERS, k=rng.randint(0, most)))


def constant(rng, depth=2):
    scalars = [None, True, False, rng.randint(-99, 99), rng.randint(-99, 99) / 8, 1e-7, text(rng)]
    if not depth or rng.random() < 0.7:
        return rng.choice(scalars)
    items = [constant(rng, depth - 1) for _ in range(rng.randint(0, 2))]
    return rng.choice([items, {text(rng): item for item in items}])


def number(rng):
    whole = rng.random() < 0.5
    unit = Fraction(1, 1 if whole else rng.choice([1, 10, 1000]))
    exact = rng.randint(-9, 9) * rng.choice([1, 13, 1001]) * unit
    schema, plain = {"type": "integer" if whole else "number"}, int if whole else float
    for name, sign in (("minimum", -1), ("maximum", 1)):
        if rng.random() < 0.6:
            gap = rng.choice([0, 1, 7, 250]) * unit
            name = f"exclusive{name.title()}" if gap and rng.random() < 0.5 else name
            schema[name] = plain(exact + sign * gap)
    if whole and 0 < abs(exact) <= 1000 and rng.random() < 0.3:
        schema["multipleOf"] = abs(int(exact))
    return schema, plain(exact)


def string(rng):
    match rng.randrange(3):
        case 0:
            pattern = rng.choice([*PATTERNS])
            return {"type": "string", "pattern": pattern}, rng.choice(PATTERNS[pattern])
        case 1:
            name = rng.choice([*FORMATS])
            return {"type": "string", "format": name}, FORMATS[name]
    value = text(rng)
    bounds = {"minLength": rng.randint(0, len(value)), "maxLength": len(value) + rng.randint(0, 1)}
    return {"type": "string", **bounds}, value


def choice(rng):
    values = [constant(rng) for _ in range(rng.randint(1, 3))]
    return {"const": values[0]} if len(values) == 1 else {"enum": values}, rng.choice(values)


def array(rng, inner):
    first, (rest, item) = [inner() for _ in range(rng.randint(0, 2))], inner()
    value = [x for _, x in first] + [item] * rng.randint(0, 3)
    value = value[: rng.randint(0, 6)]
    schema = {"type": "array", "items": rest, "minItems": rng.randint(0, len(value))}
    schema |= {"prefixItems": [x for x, _ in first]} if first else {}
    return schema | rng.choice([{}, {"maxItems": len(value) + rng.randint(0, 1)}]), value


def mapping(rng, inner):
    """Its keys are shuffled, unless all are required and no others are allowed."""
    members = {text(rng): inner() for _ in range(rng.randint(1, 4))}
    present = [key for key in members if rng.random() < 0.7]
    required = [key for key in present if rng.random() < 0.5]
    pairs, others = [(key, members[key][1]) for key in present], {"additionalProperties": False}
    if is_open := rng.random() < 0.4:
        schema, value = inner()
        pairs += [(f"more{text(rng)}", value)]
        patterned = others | {"patternProperties": {"^more": schema}}
        others = rng.choice([{"additionalProperties": schema}, patterned])
    if is_open or len(required) < len(members):
        rng.shuffle(pairs)
    properties = {key: schema for key, (schema, _) in members.items()}
    return {"type": "object", "properties": properties, "required": required, **others}, dict(pairs)


def schema_and_value(rng):
    """The grammar can enforce all of the schema, unless a number is spelled with an exponent."""
    definitions = {}

    def draw(depth):
        if not depth or rng.random() < 0.2:
            return rng.choice([number, string, choice])(rng)
        kind = rng.choice([array, mapping, mapping, "anyOf", "allOf", "$ref"])
        if callable(kind):
            return kind(rng, lambda: draw(depth - 1))
        schema, value = draw(depth - 1)
        if kind == "$ref":
            definitions[name := f"d{len(definitions)}"] = schema
            return {"$ref": f"#/$defs/{name}"}, value
        other = draw(depth - 1)[0] if kind == "anyOf" else {"title": "Anything"}
        return {kind: rng.sample([schema, other], 2)}, value

    schema, value = draw(3)
    return schema | {"$defs": definitions}, value


def spelling(rng, value):
    """One of the ways in which serializers write JSON."""
    layouts = [{}, {"separators": (",", ":")}, {"separators": (" , ", " : ")}]
    layouts += [{"indent": indent} for indent in (0, 2, 4, "\t")]
    spelled = json.dumps(value, ensure_ascii=rng.random() < 0.5, **rng.choice(layouts))
    dialects = [{}, {"\n": "\r\n"}, {"/": r"\/"}, {"<": r"\u003c", "&": r"\u0026", "'": r"\u0027"}]
    dialects += [{"ä": r"\u00E4", "😀": r"\uD83D\uDE00"}]
    return spelled.translate(str.maketrans(rng.choice(dialects)))


def changed(rng, value):
    """The value with one small change, which may or may not leave it valid."""
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        copy = value.copy()
        key = rng.choice([*(value if isinstance(value, dict) else range(len(value)))])
        if rng.random() < 0.8:
            copy[key] = changed(rng, value[key])
        else:
            del copy[key]
        return copy
    match value:
        case dict():
            return value | {text(rng): constant(rng)}
        case list():
            return [*value, *value[-1:]]
        case str():
            at = rng.randint(0, len(value))
            return value[:at] + text(rng, 1) + value[at + rng.randint(0, 1) :]
        case int() | float() if not isinstance(value, bool):
            return round(value + rng.choice([-1, 1]) * rng.choice([1, 7, 250, 0.1, 0.007]), 9)
    return constant(rng)

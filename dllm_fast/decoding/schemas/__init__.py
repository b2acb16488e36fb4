"""JSON schemas: the grammar enforces what it can, and a validator checks the rest.

`reading` checks a schema. `json_grammar` writes rules that allow its valid values, and some others.
`validation` then judges each finished answer by the schema itself.
"""

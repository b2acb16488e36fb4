"""A grader for `eval --grader`, and a score for `report --score` or `route(score=...)`."""


def mentions(text, row):
    """Right if the expected output appears anywhere in the answer, in any letter case."""
    return row["output"].casefold() in text.casefold()


def first_glance(placement):
    """The mean confidence of the first pass, in which the whole answer is masked."""
    return float(placement.trace[0].mean())

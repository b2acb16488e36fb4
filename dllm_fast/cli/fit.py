"""`route --fit`: fits a `Classifier` on all the examples, and labels the queries with it."""

import hashlib
import json
import math
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import dllm_fast
from dllm_fast.cli.flags import MACHINE_SETTINGS, flag_of, route_arguments
from dllm_fast.cli.options import ExampleOptions, SearchOptions, given
from dllm_fast.cli.progress import progress_bar
from dllm_fast.cli.queries import QueryFile
from dllm_fast.extras import require
from dllm_fast.formats.rows import EXAMPLES, Pairs, Record
from dllm_fast.routing.options import Options

if TYPE_CHECKING:
    from dllm_fast import Model
    from dllm_fast.cli.queries import Outcome

_WORDING = ("template", "separator", "instruction", "chat")
# A classifier always takes the one shortcut that --fast has for choices.
_ACCEPTED = (*_WORDING, "positions", "seed", "fast", *MACHINE_SETTINGS)


@dataclass(frozen=True)
class Fitting:
    """A pool of labelled texts, and the arguments of the `Classifier` that learns from it."""

    source: str
    pool: Pairs
    arguments: Mapping[str, Any]

    @classmethod
    def read(
        cls, examples: ExampleOptions, decoding: Any, search: SearchOptions, budget: int | None
    ) -> "Fitting":
        """Check the flags and read the pool, before any weights are fetched."""
        require("sklearn", "labels")
        if examples.examples is None:
            raise ValueError("--fit learns from labelled texts; give their file as --examples")
        unset = vars(type(decoding)()) | vars(SearchOptions())
        for name, value in (vars(decoding) | vars(search)).items():
            if name not in _ACCEPTED and value != unset[name]:
                raise ValueError(
                    "--fit takes its classes from --examples and decodes nothing, so "
                    f"{flag_of(name) or f'--{name}'} can't apply; drop it"
                )
        pool, settings = examples.pool(route_arguments(decoding))
        kept = {name: settings.get(name) for name in (*_WORDING, "positions", "backend")}
        more = dict(shots=examples.shots, seed=decoding.seed, token_budget=budget)
        return cls(str(examples.examples), pool, given(**kept, **more))

    @property
    def as_choices(self) -> dict[str, Any]:
        """The arguments of `route` whose results would have the same columns."""
        wording = {name: self.arguments[name] for name in _WORDING if name in self.arguments}
        return wording | {"choices": sorted({label for _, label in self.pool})}

    def fit(self, model: "Model") -> "dllm_fast.Classifier":
        """Fit the classifier, and tell the user what accuracy to expect."""
        from dllm_fast.prompts.room import PromptTooLong

        texts, labels = zip(*self.pool, strict=True)
        try:
            with progress_bar("Fitting") as progress:
                fitted = dllm_fast.Classifier(model, **self.arguments).fit(texts, labels, progress)
        except PromptTooLong as error:
            raise ValueError(f"in {self.source}, counting from 0, {error}") from None
        verdict = f"{fitted.cv_accuracy_:.0%} were right in cross-validation"
        if math.isnan(fitted.cv_accuracy_):
            verdict = "they are too few to tell what accuracy to expect"
        classes = len(fitted.classes_)
        print(f"Fitted {classes:,} class(es) on {len(texts):,} rows; {verdict}.", file=sys.stderr)
        return fitted

    def label(self, model: "Model", text: str) -> "dllm_fast.RouteResult":
        """Fit the classifier, and label one text."""
        (outcome,) = self.fit(model)._route_many([text])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


@dataclass(frozen=True)
class LabelledFile(QueryFile):
    """A file of queries that a classifier answers. It is fitted once the first answer is due."""

    fitting: Fitting

    def _checked_model(self, first: Record) -> "Model":
        return self.load()

    def _settings(self, model: "Model") -> dict[str, Any]:
        options = Options.read(**self.fitting.as_choices).for_model(model)
        pool = hashlib.sha256(json.dumps(self.fitting.pool).encode()).hexdigest()
        picks = {name: self.fitting.arguments.get(name) for name in ("shots", "positions", "seed")}
        return {
            "fit": True,
            "examples": pool,
            **{n: getattr(options, n) for n in _WORDING},
            **picks,
        }

    def _query(self, record: Record, columns: Collection[str]) -> dict[str, Any]:
        query = super()._query(record, columns)
        settings = query.pop("settings")
        own = [
            n for n, x in settings.items() if n != "instruction" or x != self.options.instruction
        ]
        if own := own + [EXAMPLES] * (EXAMPLES in query):
            raise ValueError(
                f"{record.where}: the row brings its own {own[0]}, and --fit has one prompt and "
                "one set of classes for all rows; take that out of the row"
            )
        return query

    def _answers(
        self, model: "Model", queries: Iterable[Any], token_budget: int | None
    ) -> Iterator["Outcome"]:
        return self.fitting.fit(model).set_params(token_budget=token_budget)._route_many(queries)

"""`--help`, with the flags that most people need first and the rest under headings."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

# By the name of a command's parameter. One that isn't here goes under the last heading.
_HEADINGS = {
    "Options": "model examples queries data out fast chat instruction choices gen_length shots "
    "limit host port api_key run speedups as_json help",
    "Files": "input_key output_key like pool",
    "Prompt and answer": "template blanks separator stop weigh schema regex",
    "Choosing a placement": "positions score vote search width keep after margin checkpoints "
    "coverage",
    "Sampling": "temperature top_p top_k seed guidance order ban_eos defer_eos",
    "Shortcuts (--fast picks these)": "steps threshold block_length cache share_examples "
    "refresh_every stop_early",
    "Model and machine": "device dtype quantize revision base no_compile backend max_rows "
    "token_budget",
    "More": "",
}
_PLACES = {name: heading for heading, names in _HEADINGS.items() for name in names.split()}
_FEW = 16  # flags, which need no headings


class Sectioned(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        if len(parameters) <= _FEW:
            return super().format_options(ctx, formatter)
        sections, order = defaultdict[str, list](list), [*_PLACES, *(p.name for p in parameters)]
        for parameter in sorted(parameters, key=lambda p: order.index(p.name)):
            if record := parameter.get_help_record(ctx):
                flag = parameter.param_type_name == "option"
                sections[_PLACES.get(str(parameter.name), "More") if flag else "Arguments"] += [
                    record
                ]
        for heading in filter(sections.get, ("Arguments", *_HEADINGS)):
            with formatter.section(heading):
                formatter.write_dl(sections[heading])

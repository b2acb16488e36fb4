"""Lays out `--help`, with the flags that most people need first and the rest under headings."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

# The names of the parameters under each heading. Any other flag goes under the last heading.
_HEADINGS = {
    "Options": "model examples queries data out fit fast chat instruction choices gen_length "
    "shots limit host port api_key run speedups as_json help",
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
_FEW = 16  # a command with at most this many flags gets no headings


class CommandWithHeadings(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        if len(parameters) <= _FEW:
            return super().format_options(ctx, formatter)
        sections = defaultdict[str, list](list)
        order = [*_PLACES, *(p.name for p in parameters)]
        for parameter in sorted(parameters, key=lambda p: order.index(p.name)):
            if record := parameter.get_help_record(ctx):
                is_flag = parameter.param_type_name == "option"
                heading = _PLACES.get(str(parameter.name), "More") if is_flag else "Arguments"
                sections[heading].append(record)
        for heading in filter(sections.get, ("Arguments", *_HEADINGS)):
            with formatter.section(heading):
                formatter.write_dl(sections[heading])

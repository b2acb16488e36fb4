"""Settings are resolved once, and a bad one is named."""

import copy
import dataclasses
import itertools
import pickle

import pytest

from dllm_fast import Sampler, SettingError, route, route_many
from dllm_fast.decoding.sampler import SHORTCUTS
from dllm_fast.routing.options import Options
from dllm_fast.routing.resolve import resolve, with_length
from dllm_fast.routing.settings import SAMPLER_NAMES
from tests.scripted import EXAMPLES
from tests.support import MODEL, jsonl, tiny

LONG = [("a", "7" * 80)] * 2


def test_samplers_that_compare_equal_get_the_same_plan():
    samplers = [Sampler(), Sampler(temperature=0.0), Sampler(share_examples=True)]
    samplers += [Sampler(share_examples=True, cache="examples"), Sampler(threshold=0.5)]
    samplers += [Sampler(**{name: getattr(Sampler, name)}) for name in SHORTCUTS]
    samplers += [dataclasses.replace(sampler, threshold=None) for sampler in samplers]
    plans = [resolve(tiny(), "q", LONG, Options(fast=True, sampler=x)) for x in samplers]
    pairs = list(itertools.combinations(zip(samplers, plans, strict=True), 2))
    assert sum(a == b for (a, _), (b, _) in pairs) > 5
    assert all(plan == other for (a, plan), (b, other) in pairs if a == b)


def test_a_shortcut_that_is_switched_off_is_visibly_another_sampler():
    off = Sampler(threshold=None)
    assert off != Sampler()
    assert (off.threshold, off.given) == (None, ("threshold",))
    assert (Sampler().threshold, Sampler().given) == (None, ())


def test_a_sampler_is_still_a_plain_dataclass_of_its_settings():
    values = dataclasses.asdict(Sampler(seed=1))
    assert values.keys() == SAMPLER_NAMES
    assert Sampler(**values).given == SHORTCUTS
    assert len({Sampler(seed=1), pickle.loads(pickle.dumps(Sampler(seed=1)))}) == 1


def test_a_list_that_the_caller_changes_later_changes_no_answer():
    choices = ["a", "b"]
    results = route_many(tiny(), ["q"], choices=choices)
    choices.append("c")
    assert list(next(results).winner.probabilities) == ["a", "b"]


def test_a_file_of_answers_takes_a_calibration_for_some_positions(cli, tmp_path):
    rows = jsonl(tmp_path / "rows.jsonl", [{"input": x, "output": y} for x, y in EXAMPLES[:2]])
    flags = [*MODEL, "--examples", rows, "--queries", rows, "--positions=0,-1"]
    cli("calibrate", *flags, "--coverage=0.5", "--out", tmp_path / "race.json")
    cli("route", *flags, "--search", tmp_path / "race.json", "--out", tmp_path / "answers.jsonl")
    assert len((tmp_path / "answers.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize("gen_length", [8, "auto"])
@pytest.mark.parametrize("fast", [False, True])
def test_a_plan_has_no_open_choice_and_resolving_changes_nothing(fast, gen_length):
    options = Options.read(fast=fast, gen_length=gen_length, sampler=Sampler(share_examples=True))
    before = copy.deepcopy(options)
    plan = resolve(tiny(), "q", EXAMPLES, options)
    assert vars(options) == vars(before)
    assert plan == resolve(tiny(), "q", EXAMPLES, options)
    assert (plan.sampler.given, plan.sampler.cache) == (SHORTCUTS, "examples")
    assert plan.positions == (0, 1, 2, 3, 4)
    assert plan.steps == plan.gen_length == plan.schedule[-1].step
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.gen_length = 3


def test_another_length_is_another_plan_within_the_cap():
    plan = resolve(tiny(), "q", EXAMPLES, Options(gen_length="auto", steps=10), cap=20)
    first, longer = plan.gen_length, with_length(plan, 99)
    assert (longer.gen_length, longer.steps, plan.gen_length) == (20, 10, first)


@pytest.mark.parametrize(
    ("setting", "arguments"),
    [
        ("gen_length", dict(gen_length="long")),
        ("gen_length", dict(gen_length="auto", sampler=Sampler(ban_eos=True))),
        ("steps", dict(steps=1, sampler=Sampler(block_length=2))),
        ("max_rows", dict(max_rows=1, sampler=Sampler(guidance=1))),
        ("positions", dict(positions=[9])),
        ("search", dict(search="sideways")),
        ("search", dict(search="beam", vote="text")),
        ("search", dict(search="best_first", score="answer")),
        ("score", dict(score=None)),
        ("template", dict(template="{input}")),
        ("blanks", dict(blanks={"why": 3})),
        ("stop", dict(stop=[""])),
        ("chat", dict(chat=True, separator=" ")),
        ("choices", dict(choices=["a", "a"])),
        ("weigh", dict(weigh="chain")),
        ("schema", dict(schema=False)),
        ("regex", dict(regex="(")),
        ("backend", dict(backend="triton")),
    ],
)
def test_an_error_carries_the_name_of_its_setting(setting, arguments):
    with pytest.raises(SettingError) as raised:
        route(tiny(), "q", EXAMPLES, **{"gen_length": 8} | arguments)
    copied = pickle.loads(pickle.dumps(raised.value))
    assert (copied.setting, str(copied)) == (setting, str(raised.value))


def test_the_command_and_lm_eval_name_a_bad_setting_as_their_user_spelled_it(cli):
    from dllm_fast.harness import RoutedLM

    cli("route", "q", *MODEL, "--top-p=2", error="error: --top-p: top_p must be")
    cli("route", "q", *MODEL, "--blank=why=3", error="error: --blank: the template must hold")
    with pytest.raises(SettingError, match=r"^cfg_scale: guidance must be"):
        RoutedLM(tiny(), cfg_scale=-1)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("calibrate", ["--vote", "--choices", "--weigh"]),
        ("chat", ["--choices", "--weigh", "--blank"]),
        ("serve", ["--blank"]),
    ],
)
def test_a_command_lists_no_flag_that_it_would_refuse(cli, command, flags):
    listed = [line.split()[0] for line in cli(command, "--help").splitlines() if line.strip()]
    assert "--gen-length" in listed
    assert not set(flags) & set(listed)

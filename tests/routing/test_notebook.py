import pickle
import re
from html.parser import HTMLParser

from dllm_fast import Beam, Prompt, Sampler, decode, route
from dllm_fast.evaluation import read_run
from tests.scripted import EXAMPLES, fixed, saying
from tests.support import ROOT, tiny


class Page(HTMLParser):
    """Its tags, its tokens as (text, step, colour), and its table's cells."""

    def __init__(self, shown):
        super().__init__()
        self.tags, self.tokens, self.rows, self._into = set(), [], [], None
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if title := dict(attributes).get("title"):
            colour = re.search(r"rgba\((\d+)", dict(attributes)["style"])[1]
            self.tokens.append(["", int(re.search(r"\d+", title)[0]), int(colour)])
            self._into = self.tokens[-1], 0
        elif tag == "tr":
            self.rows.append([])
        elif tag == "td":
            self.rows[-1].append("")
            self._into = self.rows[-1], -1

    def handle_endtag(self, tag):
        self._into = None if tag in ("span", "td") else self._into

    def handle_data(self, data):
        if self._into:
            self._into[0][self._into[1]] += data


def test_each_placement_has_its_confidences_and_the_winner_is_marked():
    result = route(tiny(), "q", EXAMPLES, 6, search=Beam())
    for placement, (label, *cells) in zip(result.placements, Page(result).rows[1:], strict=True):
        assert label == f"{placement.position}{' (chosen)' * (placement is result.winner)}"
        if placement.finished:
            scores = placement.average_confidence, placement.decoded_confidence
            assert cells[:2] == [f"{score:.4f}" for score in scores]
        else:
            assert cells == ["", "", "unfinished"]


def test_tokens_are_shaded_by_their_step():
    model = fixed([[0.0, lead] for lead in (2, 4, 1, 3)])
    tokens = Page(decode(model, Prompt([1]), gen_length=4)).tokens
    assert [step for _, step, _ in tokens] == [2, 0, 3, 1]
    reds = [red for _, _, red in tokens]
    assert reds[1] < reds[3] < reds[0] < reds[2]


def test_text_stays_text_and_characters_stay_whole_in_a_result_and_in_its_copy():
    ids = tiny().tokenizer.encode('"><script>&lt; é 日本\x1b', add_special_tokens=False)
    model = saying(tiny(), [*ids, tiny().eos_ids[0], *ids])
    result = route(model, "q", gen_length=2 * len(ids) + 1, sampler=Sampler(order="left"))
    stored = pickle.dumps(result)
    assert b"tokenizers" not in stored
    for page in (Page(result), Page(pickle.loads(stored))):
        assert "".join(text for text, *_ in page.tokens) == r'"><script>&lt; é 日本\x1b'
        assert "script" not in page.tags


def test_choices_show_their_probabilities():
    result = route(tiny(), "q", EXAMPLES[:1], choices=["<a>", "b"])
    assert f"{result.winner.probabilities['<a>']:.1%}  &lt;a&gt;" in result._repr_html_()


def test_a_placement_of_a_stored_run_shows_its_text():
    seen = []
    read_run(ROOT / "tests/stored/run-v1", {"Seen": lambda p: seen.append(p) or 0})
    assert Page(seen[0]).rows[1][1] == f"{seen[0].average_confidence:.4f}"

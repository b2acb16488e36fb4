"""The page and the figures' files."""

import base64
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

from dllm_fast.analysis.page import MOST_DISAGREEMENTS, publish
from dllm_fast.cli import app
from dllm_fast.evaluation.reporting import accuracy_table
from tests.analysis.runs import grades, make_run

MARKUP = '</pre><script>"{{ 7 * 7 }}"</script> $\\nonsense{$ 漢'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def small_run(**changes):
    """It allows two figures only."""
    return make_run([[True]], gen_length=2, **changes)


@pytest.mark.filterwarnings("error::UserWarning")
def test_text_stays_text_in_the_page_the_labels_and_the_file_names(tmp_path):
    run = make_run([[True, False]] * 2, gen_length=1, failed={1}, model=MARKUP, source=MARKUP)
    other = make_run([[False] * 2], gen_length=1, example_seed=1, source=MARKUP)
    run.records[0] |= {"input": f"input {MARKUP}", "gold": f"gold {MARKUP}"}
    run.records[0]["placements"][0]["text"] = f"text {MARKUP}\x1b\ud800"
    run.manifest["examples"][0][0] = f"example {MARKUP}"
    run.records[1]["error"] = f"error {MARKUP}"
    publish([run, other], tmp_path / "page.html", tmp_path / "figures")

    page = Page(tmp_path / "page.html")
    assert "script" not in page.tags
    for place in ("input", "gold", "text", "error", "example", "Sensitivity:"):
        assert f"{place} {MARKUP}" in page.text
    assert "\\x1b\\ud800" in page.text
    assert (tmp_path / "figures/sensitivity-pre-script-7-7-script-nonsense.png").is_file()


def test_the_page_embeds_each_figure_and_links_to_nothing(tmp_path):
    publish([small_run()], tmp_path / "new/page.html", tmp_path / "figures")
    links = Page(tmp_path / "new/page.html").links
    embedded = {base64.b64decode(link.removeprefix("data:image/png;base64,")) for link in links}
    assert embedded == {path.read_bytes() for path in (tmp_path / "figures").iterdir()}
    assert len(embedded) == 2


@pytest.mark.slow
def test_runs_in_folders_of_one_name_keep_their_own_figures(tmp_path):
    runs = [small_run(folder=f"{name}/My Run", digest=name) for name in "ab"]
    publish(runs, None, tmp_path, "pdf")
    names = {f"{kind}-my-run{n}.pdf" for kind in ("order", "steps") for n in ("", "_2")}
    assert {path.name for path in tmp_path.iterdir()} == names
    assert all(path.read_bytes().startswith(b"%PDF") for path in tmp_path.iterdir())


@pytest.mark.slow
def test_disagreements_are_capped_and_counted(tmp_path):
    publish([make_run(grades([30, 0], 35), gen_length=1)], tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text()
    assert re.findall(r"\d+", re.search("<summary>(.*?)</summary>", html, re.S)[1]) == ["30", "20"]
    assert re.findall(r"<pre>query (\d+)</pre>", html) == [*map(str, range(MOST_DISAGREEMENTS))]


def test_the_page_opens_with_the_verdict_and_shows_its_row_and_prompt(tmp_path):
    run = make_run(grades([0, 20, 0], 20), gen_length=1, instruction="Say.")
    publish([run], tmp_path / "page.html")
    html, text = (tmp_path / "page.html").read_text(), Page(tmp_path / "page.html").text
    opening = re.match(r"[^<]*<div[^<]*<p><strong>(.*?)<", html.partition("</h1>")[2])
    assert opening[1] == accuracy_table(run.summary()).lead[0]
    assert re.findall('<tr class="chosen"><td>(.*?)<', html) == ["Position 1"]
    assert "Say.\npool 0 0: out\n[query]: [answer]\npool 0 1: out\n" in text


def test_a_run_with_nothing_scored_still_gets_its_page(tmp_path):
    publish([small_run(failed={0})], tmp_path / "page.html")
    assert "0 of 1 queries scored" in Page(tmp_path / "page.html").text


@pytest.mark.parametrize(
    ("options", "drawn"),
    [
        (["--threshold=0.01", "--block-length=3"], {"attention", "order", "searches"}),
        (["--search=best_first", "--temperature=1"], {"steps"}),
    ],
    ids=["threshold", "cheaper search"],
)
@pytest.mark.slow
def test_report_draws_what_eval_stored(tmp_path, options, drawn):
    data = tmp_path / "data.csv"
    data.write_text("input,output\n" + "".join(f"{n},{n + 1}\n" for n in range(6)))
    model = Path(__file__).parents[1] / "fixtures/tiny-dream"
    evaluate = ["eval", "custom", f"--model={model}", f"--data={data}", f"--out={tmp_path}/run"]
    evaluate += ["--device=cpu", "--shots=2", "--gen-length=6", "--attention=1", *options]
    for command in (evaluate, ["report", f"{tmp_path}/run", f"--figures={tmp_path}"]):
        assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    assert drawn <= {path.name.removesuffix("-run.png") for path in tmp_path.glob("*.png")}


@pytest.mark.slow
def test_the_users_matplotlib_settings_are_neither_used_nor_changed(tmp_path):
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        before = matplotlib.rcParams.copy()
        publish([small_run()], tmp_path / "theirs.html")
        assert matplotlib.rcParams.copy() == before
    publish([small_run()], tmp_path / "plain.html")
    assert (tmp_path / "theirs.html").read_bytes() == (tmp_path / "plain.html").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("fmt", ["png", "pdf"])
def test_only_our_own_figures_are_replaced(tmp_path, fmt):
    for _ in range(2):
        publish([small_run()], None, tmp_path, fmt)
    first, second = sorted(tmp_path.iterdir())
    first.unlink()
    Figure().savefig(second)
    mine = second.read_bytes()
    with pytest.raises(ValueError, match="exists and is no figure that dllm-fast wrote"):
        publish([small_run()], tmp_path / "page.html", tmp_path, fmt)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {second: mine}


def test_unusable_destinations_are_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is a folder; name a file"):
        publish([], tmp_path)
    with pytest.raises(ValueError, match="is a file; name a folder"):
        publish([], None, tmp_path / "file")
    with pytest.raises(ValueError, match="choose from png, pdf"):
        publish([], None, tmp_path, "gif")


@pytest.mark.parametrize("missing", ["matplotlib", "scipy"])
def test_tables_need_no_extra_and_the_page_names_the_one_it_lacks(missing):
    script = f"""
import sys
sys.modules[{missing!r}] = sys.modules["torch"] = None
import dllm_fast.analysis.sweeps
print("tables")
import dllm_fast.analysis.page
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "tables\n"
    assert f"{missing} is not installed; it comes with the 'plot' extra" in done.stderr

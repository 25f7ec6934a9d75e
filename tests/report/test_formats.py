import base64
import csv
import html
import io
import json
import math
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from rich.console import Console

from lightning_vla_eval.analysis import factored_rows
from lightning_vla_eval.cli.report import render
from lightning_vla_eval.report.action_figures import sampled_chunks
from lightning_vla_eval.report.clips import episode_gif, save_clip
from lightning_vla_eval.report.content import PUBLISHED
from lightning_vla_eval.report.escaping import escape_latex, escape_markdown
from lightning_vla_eval.report.factored_table import markdown_table, terminal_table
from lightning_vla_eval.report.figures import metrics_figure, normalise, picture, success_bars, warm_up_end
from lightning_vla_eval.report.text_formats import print_reports
from tests.analysis.records import USUAL, build_report, episodes, write, write_scores

NAME = r"=1+1 <b>[red]$\x$|*a*&%"
INSTRUCTION = '"><script>alert(1)</script> {{ 7 * 7 }} 押す'
FRAMES = [np.full((8, 8, 3), shade, np.uint8) for shade in (0, 100, 200)]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    write_scores(folder, energy_score=[3, 1, 2], action_mse=[3, 2, 1], reverse_kl=[math.nan, -1, 2])
    for step, letters in [(100, "0000"), (200, "1111"), (300, "1110")]:
        played = episodes({"in_distribution": letters, NAME: "0t01", "esc\x1b[2J": "eeee"}, instruction=INSTRUCTION)
        save_clip(folder, write(folder, played, step=step), played[4], f"GIF of step {step}".encode())
    return build_report([folder], [folder])


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def shown(renderable, width=200):
    console = Console(file=io.StringIO(), width=width)
    renderable(console)
    return console.file.getvalue()


def test_the_page_holds_its_own_figures_and_the_right_clip_and_names_stay_text(report):
    page = Page(render([report], "html"))
    assert NAME in page.texts and any(INSTRUCTION in text for text in page.texts)
    assert not page.tags & {"script", "b", "link"}
    contents = [base64.b64decode(re.fullmatch(r"data:image/\S+;base64,(.*)", source)[1]) for source in page.sources]
    *figures, clip = contents
    assert clip == b"GIF of step 300"
    assert len(figures) == 6
    assert NAME in "".join(ElementTree.fromstring(figures[0]).itertext())


def test_names_stay_text_in_markdown(report):
    page = Page(MarkdownIt().enable("table").render(render([report], "markdown")))
    assert NAME in page.texts and not page.tags & {"b", "em", "a"}


def test_any_text_comes_back_from_markdown_as_it_went_in():
    generator, markdown = np.random.default_rng(0), MarkdownIt().enable("strikethrough")
    for _ in range(200):
        text = "".join(generator.choice(list("ab_*`[]()<>&;#!~|\\$"), 8))
        rendered = markdown.renderInline(escape_markdown(text))
        assert "<" not in rendered and html.unescape(rendered) == text


def test_names_stay_text_in_latex(report):
    assert escape_latex(r"[a]_\b{50%}--&") == r"{[}a{]}\_\textbackslash{}b\{50\%\}-{}-\&"
    text = render([report], "latex")
    assert f"\n{escape_latex(NAME)} & lighting & 0.250 & 0.25 (0.05--0.70) \\\\" in text
    assert "$-$0.500" in text and "\x1b" not in text


def test_names_stay_text_in_the_terminal(report):
    text = shown(lambda console: print_reports([report], console))
    assert NAME in text and r"esc\x1b[2J" in text and "\x1b" not in text


def test_a_narrow_terminal_breaks_no_figure(tmp_path):
    for seed in range(7):
        write(tmp_path, seed=seed)
    text = shown(lambda console: print_reports([build_report([tmp_path])], console), width=60)
    assert text.count("0.25 (0.05-0.70)") == 7


def test_a_spreadsheet_runs_no_name_as_a_formula(report):
    rows = list(csv.DictReader(io.StringIO(render([report], "csv"))))
    assert (rows[1]["condition"], rows[1]["gap"], rows[1]["versus_gap"]) == ("'" + NAME, "-0.5", "0.0")


def test_the_csv_reads_back_as_counts(tmp_path):
    for seed in range(2):
        write(tmp_path, USUAL | {"-5 degrees": "1100"}, seed=seed)
    first = build_report([tmp_path])
    (tmp_path / "table.csv").write_text(render([first], "csv"))
    second = build_report([tmp_path / "table.csv"])
    assert [(r.condition, r.seeds) for r in second.conditions] == [(r.condition, r.seeds) for r in first.conditions]


def test_json_has_null_for_what_is_unknown(report):
    document = json.loads(render([report], "json"))
    assert [row["mean"] for row in document["conditions"]] == [0.75, 0.25, None]
    [curves] = document["curves"]
    assert curves["scores"]["reverse_kl"] == [None, -1, 2]
    assert curves["agreement"]["action_mse"]["pick"] == 300


def test_published_rates_stand_beside_a_libero_run_only(tmp_path, report):
    write(tmp_path, episodes({"in_distribution": "1110"}, suite="libero_goal"))
    text, row = render([build_report([tmp_path])], "markdown"), PUBLISHED[0]
    assert "| this run (measured) | 0.750 |" in text
    assert f"| {row.model} (published) | {row.rates['libero_goal']:.3f} |" in text
    assert row.url in text and "played 1 of each suite's tasks" in text
    assert "published" not in render([report], "markdown")


def test_curves_are_drawn_on_a_log_scale_from_zero_to_one():
    assert normalise(np.array([100.0, 10, 1])) == pytest.approx([1, 0.5, 0])
    assert normalise(np.array([2.0, 2])) == pytest.approx([0, 0])


def test_the_warm_up_is_cut_but_never_a_pick(tmp_path):
    write_scores(tmp_path / "a", energy_score=range(20, 0, -1))
    write_scores(tmp_path / "b", energy_score=[2, 1, *range(3, 21)])
    late, early = (build_report([tmp_path / name]).curves[0] for name in "ab")
    assert (warm_up_end(late), warm_up_end(early)) == (300, 200)
    raw, _, pick = metrics_figure(late).axes[0].lines
    assert (raw.get_xdata()[0], pick.get_xydata().tolist()) == (300, [[2000, 0]])


def test_one_evaluations_table_shows_errors_only_where_there_are_some():
    clean, broken = factored_rows(episodes(USUAL)), factored_rows(episodes(USUAL | {NAME: "1eee"}))
    assert markdown_table(clean).endswith("| dim | lighting | 1/4 | 0.25 | 0.05 to 0.70 | -0.75 |")
    text = shown(lambda console: console.print(terminal_table(broken, "[bold]")))
    assert "errors" in text and NAME in text and "[bold]" in text


def test_the_callbacks_figures_draw_whatever_the_names_and_gaps():
    bars = success_bars([[row] for row in factored_rows(episodes(USUAL | {NAME: "eeee"}))], NAME)
    assert [bar.get_width() for bar in bars.axes[0].patches if not math.isnan(bar.get_width())] == [1, 0.25]
    assert picture(bars).width == 750
    assert len(sampled_chunks(np.zeros((2, 3, 4, 12)), np.full((2, 4, 12), np.nan)).axes) == 8


def test_a_clip_has_a_page_for_each_frame():
    [episode] = episodes({"dim": "0"}, instruction=INSTRUCTION)
    clip = Image.open(io.BytesIO(episode_gif(episode, FRAMES, 0.05)))
    assert (clip.n_frames, clip.width) == (3, 256)

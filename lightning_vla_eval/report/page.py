"""A report as one HTML page, which holds its own figures and clips and loads nothing."""

import base64
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from typing import Any

from jinja2 import Environment, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure

from lightning_vla_eval.analysis.curves import Curves
from lightning_vla_eval.report.action_figures import episodes_figure, error_figure
from lightning_vla_eval.report.clips import saved_clips
from lightning_vla_eval.report.content import Report
from lightning_vla_eval.report.escaping import printable
from lightning_vla_eval.report.figures import gaps_figure, metrics_figure, success_bars, success_figure, warm_up_end
from lightning_vla_eval.report.held_out_tables import held_out_tables, shown_detail
from lightning_vla_eval.report.overview import overview
from lightning_vla_eval.report.tables import heading, result_tables

_MOST_CONDITIONS_DRAWN, _MOST_CURVES_DRAWN = 80, 12
_MOST_CLIP_BYTES = 20_000_000


@dataclass(frozen=True)
class _Picture:
    """An image as a data URL, with its caption."""

    address: str
    caption: str


def as_html(*reports: Report) -> str:
    """The reports as a self-contained HTML page."""
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # not a macro's markup
    )
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    top = overview(reports)
    sections = [_section(report, _MOST_CLIP_BYTES // len(top.sections)) for report in top.sections]
    return template.render(title=heading(reports[0])[0], overview=top, sections=sections)


def _section(report: Report, clip_bytes: int) -> dict[str, Any]:
    """What the page shows of one model."""
    notes = list(report.notes)
    if len(report.conditions) > _MOST_CONDITIONS_DRAWN:
        notes.append(f"The figures show the first {_MOST_CONDITIONS_DRAWN} conditions; the tables show all.")
    if len(report.curves) > _MOST_CURVES_DRAWN:
        notes.append(f"Only the first {_MOST_CURVES_DRAWN} runs' curves are drawn.")
    clips, left_out = _clips(report, clip_bytes)
    if left_out:
        notes.append(f"{left_out} clips are left out, to keep the page's under {_MOST_CLIP_BYTES // 10**6} MB.")
    curves = [
        (
            each.label,
            held_out_tables(each),
            list(_curve_pictures(each)) if index < _MOST_CURVES_DRAWN and len(each.steps) > 1 else [],
            list(_action_pictures(each)) if index < _MOST_CURVES_DRAWN else [],
        )
        for index, each in enumerate(report.curves)
    ]
    pictures, tables = list(_result_pictures(report)), result_tables(report)
    texts = {"name": report.source.model.name, "heading": heading(report), "notes": notes}
    return texts | {"pictures": pictures, "tables": tables, "curves": curves, "clips": clips}


def _result_pictures(report: Report) -> Iterator[_Picture]:
    rows, compared = report.conditions[:_MOST_CONDITIONS_DRAWN], report.comparison[:_MOST_CONDITIONS_DRAWN]
    marks = "The dot is the mean, the bar its 95% interval, and each tick a seed."
    if rows:
        caption = "Success. The bar is the mean; each dot is a seed, with its 95% Wilson interval."
        yield _drawn(success_bars([row.seeds for row in rows]), caption)
    if len(rows) > 1:
        yield _drawn(gaps_figure(rows, "gap in success rate"), f"Gap from {rows[0].condition}. {marks}")
    if compared:
        yield _drawn(gaps_figure(compared, "run minus baseline"), f"Difference from the baseline. {marks}")


def _curve_pictures(curves: Curves) -> Iterator[_Picture]:
    yield _drawn(
        metrics_figure(curves),
        f"Held-out metrics from step {warm_up_end(curves)}, past the warm-up: raw (faint) and smoothed, each on its "
        "own log scale. A marker is a metric's pick.",
    )
    if curves.agreements:
        yield _drawn(success_figure(curves), "Success in its 95% Wilson band, with each metric's pick.")
    if "reverse_kl" in curves.scores:
        caption = "Reverse KL beside action MSE. Its lowest point moves with its bandwidth."
        yield _drawn(metrics_figure(curves, ("action_mse", "reverse_kl")), caption)


def _action_pictures(curves: Curves) -> Iterator[_Picture]:
    step, detail = shown_detail(curves)
    if detail.by_dimension:
        yield _drawn(error_figure(detail), f"Where the error lies at step {step}, in the scores' scale.")
    if traces := detail.read_traces():
        caption = f"Step {step} along whole held-out episodes. Each chunk starts from the demonstration's observation."
        yield _drawn(episodes_figure(traces), caption)


def _drawn(figure: Figure, caption: str) -> _Picture:
    file = io.BytesIO()
    # The browser sets the text, so a letter that matplotlib's font lacks still shows. The salt makes pages repeatable.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "report"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return _Picture(_address("image/svg+xml", file.getvalue()), caption)


def _clips(report: Report, most_bytes: int) -> tuple[list[_Picture], int]:
    """The clips of the evaluations in the table, by condition, and how many did not fit. Early seeds go in first."""
    found, size, left_out = [], 0, 0
    for stored in report.source.chosen:
        for episode, file in saved_clips(stored.file.parent, stored.evaluation):
            size += file.stat().st_size
            if size > most_bytes:
                left_out += 1
                continue
            caption = (
                f"{episode.condition}, seed {stored.seed}: \N{LEFT DOUBLE QUOTATION MARK}{episode.instruction}"
                f"\N{RIGHT DOUBLE QUOTATION MARK}, {episode.outcome} after {episode.steps} steps."
            )
            found.append((episode.condition, _Picture(_address("image/gif", file.read_bytes()), caption)))
    order = list(report.source.results)
    return [picture for _, picture in sorted(found, key=lambda entry: order.index(entry[0]))], left_out


def _address(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"

"""Spares each of the tests' hundreds of short runs the work that is the same in all of them."""

import os
import re
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

save_figure = Figure.savefig
_compile_template = jinja2.Environment.compile
_compiled = {}


def install():
    """A command that a test starts as a child takes none of these shortcuts."""
    os.fsync = lambda descriptor: None  # It only matters when the power fails.
    Figure.savefig = _save_all_but_a_runs_plot
    jinja2.Environment.compile = _compile_the_report_once


def _save_all_but_a_runs_plot(figure, path, **options):
    """The product still builds the figure. To have it drawn, a test takes the fixture `drawn_plots`."""
    if isinstance(path, os.PathLike) and re.search(r"\b(loss|reward)\.png", Path(path).name):
        Path(path).write_text(repr([line.get_xydata().tolist() for axes in figure.axes for line in axes.lines]))
    else:
        save_figure(figure, path, **options)


def _compile_the_report_once(environment, source, *args, **options):
    if not (isinstance(source, str) and "<style>" in source):
        return _compile_template(environment, source, *args, **options)
    if source not in _compiled:
        _compiled[source] = _compile_template(environment, source, *args, **options)
    return _compiled[source]

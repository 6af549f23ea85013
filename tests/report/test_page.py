import re
from html.parser import HTMLParser

import numpy as np
import pytest

from loraga.report.findings import sample_advice
from tests.support import stock, tiny
from tests.support.commands import INIT, run


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes = [], set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}


def test_shows_the_true_shares_escapes_names_and_stands_alone(settings, data, tmp_path):
    model = tiny.write_model(tmp_path / '<script src="x">&')
    text = (run(INIT, settings, model_name_or_path=model, loraga_init_samples=64) / "init" / "report.html").read_text()
    page = Page(text)
    assert "script" not in page.tags and "&lt;script src=" in text
    assert not page.attributes & {"src", "href"} and "url(" not in text
    assert page.tags.count("polyline") == 28

    shown = [float(cell) for cell in re.findall(r'<td style="[^"]*">([-\d.]+)</td>', text)]
    gradients = stock.dense_gradients(stock.load(model), tiny.read_jsonl(data / "train.jsonl"))
    energies = [np.linalg.svd(gradient, compute_uv=False) ** 2 for gradient in gradients.values()]
    assert len(shown) == 2 * 28  # the shares, then the cosines
    assert shown[:28] == pytest.approx([100 * e[:8].sum() / e.sum() for e in energies], abs=3)  # from 16 probes


@pytest.mark.parametrize(
    ("cosine", "advice"),
    [(0.9, "enough rows"), (0.5, "about 136 rows"), (0.01, "mostly noise"), (None, "no two halves")],
)
def test_advice(cosine, advice):
    assert advice in sample_advice({"sample": {"rows": [0] * 64}, "modules": {"m": {"halves_cosine": cosine}}})

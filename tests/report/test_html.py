import html
import json
import math
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from minigpt import GPT, GPTConfig
from minigpt.report import (
    Answer,
    LossPoint,
    Report,
    charts,
    compute_attention_maps,
    measure_memorization,
    write_report,
)
from minigpt.text import Tokenizer

VERSE = "على قدر أهل العزم تأتي العزائم * وتأتي على قدر الكرام المكارم\n"
MARKUP = "</script></svg><img src=x onerror=\"document.title='ran'\">{{ 1 + 1 }}&amp;"

# Renders the report in iframes of desktop and phone width, and outputs the layout as JSON.
MEASUREMENT_PAGE = """<meta charset="utf-8"><body>
<iframe width="1280" srcdoc="PAGE"></iframe><iframe width="360" srcdoc="PAGE"></iframe>
<script>onload = () => {
  const layout = [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => {
    const all = selector => [...page.querySelectorAll(selector)];
    const boxes = selector => all(selector).map(element => element.getBoundingClientRect());
    return {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      title: page.title,
      injectedElements: all("img, script").length,
      samples: all("#samples .grid .text").map(element => element.textContent),
      directions: all("#samples .grid .text").map(element => getComputedStyle(element).direction),
      sampleTops: boxes("#samples .grid .text").map(box => box.top),
      verseRowCounts: all(".verses span").map(span =>
        new Set([...span.getClientRects()].map(box => box.top)).size),
      hiddenWidths: all(".verses").map(element => element.scrollWidth - element.clientWidth),
      answerTops: boxes(".answer .samples .text").map(box => box.top),
      baselines: boxes(".baseline line").map(box => box.top),
      dots: boxes("circle").map(box => [box.x + box.width / 2, box.y + box.height / 2]),
      curve: boxes("polyline.validation")[0],
      maps: boxes(".maps svg").map(box => box.width),
    };
  });
  document.body.textContent = JSON.stringify(layout);
}</script>"""


def make_attention_maps(text, **shape):
    tokenizer = Tokenizer.characters(text)
    model = GPT(GPTConfig(tokenizer.vocab_size, n_layer=2, n_head=2, n_embd=8, **shape))
    for parameter in model.parameters():
        parameter.data *= 1 if parameter.data.ndim == 1 else 20  # so that heads differ
    return model, compute_attention_maps(model, tokenizer, tokenizer.encode_array(text))


def make_report(text):
    return Report(
        title=text.strip(),
        steps=1000,
        losses=[(0, None, 3.7), (500, 2.4, 2.0), (1000, 1.6, 2.1)],
        saved=LossPoint(500, 2.0),
        baselines={"uniform": 3.66, "bigram": 2.62, text: 2.17},
        samples=[(0, "x" + text), (100, text * 3), (400, "\n" + text), (1000, text + "ب" * 150)],
        memorization=measure_memorization(text, text),
        prompt=text,
        answers=[Answer(text, text, text, text, 1000)],
        attention=make_attention_maps(text)[1],
        settings={"corpus": text, text: 1},
        command=f"minigpt train {text}",
        attribution=text,
    )


@pytest.fixture
def render_page(tmp_path):
    def render(report):
        write_report(tmp_path / "report.html", report)
        return (tmp_path / "report.html").read_text("utf-8")

    return render


@pytest.fixture
def measure_in_browser(render_page, tmp_path):
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""

    def measure(report):
        frames = tmp_path / "frames.html"
        frames.write_text(
            MEASUREMENT_PAGE.replace("PAGE", html.escape(render_page(report))), "utf-8"
        )
        profile = f"--user-data-dir={tmp_path}/profile"
        command = [chromium, *flags.split(), offline, profile, frames.as_uri()]
        process = subprocess.run(command, capture_output=True, check=True, timeout=300)
        return json.loads(html.unescape(re.search("<body>(.*)</body>", process.stdout.decode())[1]))

    return measure


def test_write_report_has_every_section_and_no_external_resource(render_page):
    text = render_page(make_report(VERSE))
    sections = re.findall(r'<section id="(\w+)"', text)
    assert sections == ["loss", "answers", "samples", "memorization", "attention", "settings"]
    assert re.findall(r"<h3>(\d+)%", text) == ["0", "10", "40", "100"]
    assert "the saved model, step 500" in text
    assert not re.search(r'src=|href="[^#]|url\(|@import', text)


def test_write_report_escapes_user_text(render_page):
    text = render_page(make_report(MARKUP))
    assert "<img" not in text
    assert "</script" not in text
    assert MARKUP in html.unescape(text)


@pytest.mark.parametrize(
    "losses",
    [
        [(0, None, 3.7)],
        [(0, None, 0.0), (1, 0.0, 0.0)],
        [(0, None, 3.7), (1, math.inf, math.nan)],
        [(0, None, 3.7), (1, 1e30, 1e30)],
    ],
)
@pytest.mark.parametrize("steps", [0, 1])
def test_write_report_draws_degenerate_losses(render_page, losses, steps):
    text = render_page(
        Report(
            "a\udcff",
            steps,
            losses,
            LossPoint(0, losses[0][2]),
            samples=[(0, "")],
            memorization=measure_memorization("", "a"),
        )
    )
    assert 'class="validation saved"' in text
    assert not re.search(r"\b(nan|inf)\b", text)


def test_write_report_omits_empty_sections(render_page):
    assert "<section" not in render_page(Report("new", 10, []))


def test_compute_attention_maps_matches_manual_softmax():
    model, maps = make_attention_maps(VERSE, n_positions=10)
    assert maps.tokens == list(maps.text) == list(VERSE[:10])
    assert maps.weights.shape == (2, 2, 10, 10)
    ids = [Tokenizer.characters(VERSE).encode(VERSE[:10])]
    x = model.h[0](model.wte(ids) + model.wpe(np.arange(10)))
    qkv = model.h[1].attn.c_attn(model.h[1].ln_1(x)).data[0]
    scores = np.tril(np.exp(qkv[:, 4:8] @ qkv[:, 12:16].T / 2))  # layer 1, head 1
    np.testing.assert_allclose(maps.weights[1, 1], scores / scores.sum(1, keepdims=True), atol=1e-5)


def test_build_heatmap_paths_draws_one_row_per_query():
    paths = charts.build_heatmap_paths(np.array([[1, 0], [0.25, np.nan]]))
    assert paths == {1.0: "M0 0.5h1", 0.5: "M0 1.5h1"}


@pytest.mark.slow
def test_write_report_layout_at_desktop_and_phone_widths(measure_in_browser):
    report = replace(make_report(VERSE), title=MARKUP, command=MARKUP, attribution=MARKUP)
    report = replace(report, samples=[*report.samples[:3], (1000, MARKUP + "m" * 200)])
    desktop, phone = measure_in_browser(report)
    assert len(set(desktop["sampleTops"])) == 1  # side by side
    assert len(set(phone["sampleTops"])) == 4
    for layout in desktop, phone:
        assert (layout["overflow"], layout["injectedElements"]) == (0, 0)
        assert layout["title"] == f"minigpt: {MARKUP}"
        assert layout["samples"] == [text for _, text in report.samples]
        assert layout["directions"] == ["rtl", "rtl", "rtl", "ltr"]
        assert len(layout["maps"]) == 4
        assert min(layout["maps"]) >= 240

        first, middle, last, best = layout["dots"]
        assert best == pytest.approx(middle, abs=0.5)
        heights = [first[1], *layout["baselines"], last[1], middle[1]]  # by decreasing loss
        assert heights == sorted(heights)
        corners = [layout["curve"][side] for side in ("left", "top", "right", "bottom")]
        assert corners == pytest.approx([*first, last[0], middle[1]], abs=2)


@pytest.mark.slow
def test_write_report_wraps_no_verse_and_puts_answers_side_by_side(measure_in_browser):
    answers = [Answer(MARKUP, VERSE * 2, MARKUP * 3, VERSE * 3, 1000)]
    report = replace(make_report(VERSE), samples=[(0, VERSE), (1000, VERSE * 3)], answers=answers)
    desktop, phone = measure_in_browser(report)
    assert desktop["answerTops"][0] == desktop["answerTops"][1]
    assert len(set(desktop["sampleTops"])) == 1
    assert set(desktop["hiddenWidths"]) == {0}
    for layout in desktop, phone:
        assert max(layout["verseRowCounts"]) == 1
        assert (layout["overflow"], layout["injectedElements"]) == (0, 0)


def get_training_points(page):
    return re.search(r'<polyline class="training" points="([^"]*)"', page)[1].split()


@pytest.mark.parametrize(("steps", "point_count"), [(1, 1), (200, 200), (1_000_000, 400)])
def test_write_report_draws_step_losses_at_bounded_size(render_page, steps, point_count):
    rows = [(0, None, 4.0), (steps, 3.0, 2.0)]
    page = render_page(Report("run", steps, rows, step_losses=np.linspace(4, 2, steps)))
    assert len(get_training_points(page)) == point_count
    assert len(page) < 20_000


def test_smooth_losses_removes_noise_without_lag():
    steps = np.arange(1, 2001)
    expected = 2 + 2 * np.exp(-steps / 100)
    noise = np.where(steps > 100, np.random.default_rng(0).normal(0, 0.1, 2000), 0)
    points = charts.smooth_losses(expected + noise)
    assert (points[0].step, points[-1].step) == (1, 2000)
    assert max(abs(loss - expected[step - 1]) for step, loss in points) < 0.05


def test_build_loss_chart_uses_evaluations_where_step_losses_are_unknown():
    rows = [(0, None, 4.0), (2, 3.5, 3.0), (4, 9.0, 2.0)]
    chart = charts.build_loss_chart(rows, [math.nan, math.nan, 2.5, 2.25, math.inf], [], 5)
    assert chart.training == [(2, 3.5), (3, 2.5), (4, 2.25)]


def test_write_report_starts_each_document_of_sample_on_new_line(render_page):
    page = render_page(Report("names", 1, [], samples=[(1, "ليلى<|endoftext|>عمر")]))
    assert 'dir="rtl">ليلى∎\nعمر<' in re.sub("</?span[^>]*>", "", page)

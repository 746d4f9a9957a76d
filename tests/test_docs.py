"""The examples of the README and the docs, taken from their pages."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jobs
import pytest
import sweep
from examples_in_docs import EXAMPLES, ROOT, blocks
from support import TESTS, python, run_python
from training import tiny

from torch_torus import _C, _cli

PAGES = sorted(path.stem for path in ROOT.glob("docs/*.md"))
README = ROOT / "README.md"


def commands(page):
    def lines(language):
        return "".join(blocks(page, language)).replace("\\\n", "").splitlines()

    typed = lines("sh") + [line[1:] for line in lines("console") if line.startswith("$")]
    return [shlex.split(line, comments=True) for line in typed]


def run_from_readme(start, folder, *more):
    (command,) = (each for each in commands(README) if shlex.join(each).startswith(start))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    settings = python("", PATH=path, XLA_FLAGS=sweep.QUICK_COMPILES) | {"args": [*command, *more]}
    finished = subprocess.run(**settings, cwd=folder, timeout=900, check=False)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_the_readme_computes_and_compiles():
    first, compiled, _ = blocks(README, "python")
    printed = run_python(first + compiled).stdout
    assert "device='tpu:0'" in printed and "torch.Size([7, 2])\nCompiles: " in printed


def test_the_readme_averages_over_two_ranks(tmp_path):
    (tmp_path / "ddp.py").write_text(blocks(README, "python")[2])
    assert run_from_readme("torchrun", tmp_path).count("[[0.5, 0.5]]") == 2


def test_the_readme_plans(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert "v6e-64" in run_from_readme("torus plan", tmp_path, "--size", "tiny")
    assert "<svg" in (tmp_path / "plan.html").read_text()


def test_the_readme_trains_and_exports_with_the_step_of_the_docs(tmp_path):
    (tiny.write(tmp_path) / "recipes").symlink_to(ROOT / "recipes")
    (tmp_path / "mine.py").write_text(*blocks(ROOT / "docs/training.md", "python"))
    smaller = "model.name=llama", "steps=2", "data.length=16", "data.held_out=2"
    run_from_readme("torus train", tmp_path, *smaller, "parts.step=mine.Step", "extra.z_loss=1e-4")
    run_from_readme("torus export", tmp_path)
    assert list(tiny.logged(tmp_path / "runs/smollm2"))[-1] == 2
    assert (tmp_path / "my-model/model.safetensors").exists()


@pytest.fixture(scope="module")
def passed(tmp_path_factory):
    """They change settings, so they have a process of their own."""
    command = [*jobs.processes(1), TESTS / "examples_in_docs.py"]
    settings = python("", TORUS_FALLBACK="error", XLA_FLAGS=sweep.QUICK_COMPILES)
    folder = tmp_path_factory.mktemp("docs")
    return subprocess.run(**settings | {"args": command}, cwd=folder, timeout=900, check=False)


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_python_examples_of_a_page(passed, page):
    assert f"\n{page} has passed\n" in passed.stdout, passed.stderr


def test_no_page_with_python_is_left_out():
    with_python = {page for page in PAGES if blocks(ROOT / f"docs/{page}.md", "python")}
    assert with_python == {*EXAMPLES, "training", "tpu-compiler"}


def test_the_torus_commands_have_options_that_exist():
    found = [each for page in PAGES for each in commands(ROOT / f"docs/{page}.md")]
    ours = [each[each.index("torus") + 1 :] for each in found if "torus" in each]
    assert len(ours) > 10
    assert all(callable(_cli._parser().parse_args(arguments).run) for arguments in ours)


def test_the_page_of_rules_has_each_as_the_checker_words_it():
    page = (ROOT / "docs/tpu-rules.md").read_text()
    rows = re.findall(r"^\| `([\w-]+)` \| \w[\w ]* \| (.*) \| (.*) \|$", page, re.MULTILINE)
    assert rows == [(name, text, source) for name, _, text, source in _C.tpu_rules()]


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in README, ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md"):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                file,
                anchor,
            )

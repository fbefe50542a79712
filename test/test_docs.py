"""The manual's examples run, and the errors that they show are the real ones."""

import re
import subprocess
import sys
from types import ModuleType

import pytest
from support import ROOT

import typedtd

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
EXAMPLES = {page.name: BLOCK.findall(page.read_text()) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples(page, tmp_path, monkeypatch, request):
    if "REDIS_URL" in "".join(EXAMPLES[page]):
        monkeypatch.setenv("REDIS_URL", request.getfixturevalue("server").url)
    module = ModuleType("manual")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    for block in EXAMPLES[page]:
        code, _, shown = block.partition("# ValidationError: ")
        if shown:
            with pytest.raises(typedtd.ValidationError) as caught:
                exec(code, vars(module))
            assert str(caught.value) == shown.replace("\n# ", "\n").rstrip()
        else:
            exec(code, vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", BLOCK.sub("", page.read_text())):
        assert (page.parent / target).exists()


def test_quickstart(tmp_path):
    command = [sys.executable, ROOT / "docs" / "examples" / "quickstart.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "ok, a valid Step" in output
    assert "reward: expected float32, found float64" in output


def test_the_schema_of_published_weights(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    weights = hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    schema = f"{ROOT / 'docs' / 'examples' / 'minilm.py'}:MiniLM"
    command = [sys.executable, "-m", "typedtd", "validate", schema, weights]
    assert "ok, a valid MiniLM" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_the_reference_has_every_public_name(tmp_path):
    pytest.importorskip("mkdocstrings")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--quiet", "-d", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    anchors = set(re.findall(r'id="([^"]+)"', (tmp_path / "api" / "index.html").read_text()))
    packages = [getattr(typedtd, name) for name in ("nn", "rl", "interop", "testing", "typing")]
    for package in [typedtd, *packages]:
        assert set(package.__all__) <= set(dir(package))
        assert [n for n in package.__all__ if f"{package.__name__}.{n}" not in anchors] == []


def test_ci_runs_the_readmes_test_command():
    [command] = re.findall(r"^.*pytest.*$", PAGES[0].read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text()

import re

import pytest
import torch
from support import ROOT

BLOCKS = {
    page: re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)
    for page in ("README.md", "docs/python.md", "docs/pytorch.md")
}


@pytest.mark.parametrize("page", BLOCKS)
def test_the_examples_run(page, layer_folder, language_folder, tmp_path, monkeypatch):
    """A page's blocks run in order, beside the files that they speak of."""
    assert BLOCKS[page]
    monkeypatch.chdir(tmp_path)
    for name, target in {"my-layer": layer_folder, "my-lm": language_folder, "models": ROOT / "models"}.items():
        (tmp_path / name).symlink_to(target)
    torch.save({"weight": torch.ones(1)}, "model.pt")
    scope = {}
    for block in BLOCKS[page]:
        exec(compile(block, page, "exec"), scope)

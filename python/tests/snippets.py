"""Finds the fenced snippets of the manual. CONTRIBUTING.md says how they are marked."""

import dataclasses
import re

from support import ROOT

PAGES = sorted(path.relative_to(ROOT).as_posix() for glob in ("*.md", "docs/*.md") for path in ROOT.glob(glob))

FENCE = re.compile(
    r"^(?:<!-- (?P<mark>[^\n]*) -->\n)?(?P<indent> *)```(?P<label>[^\n]*)\n(?P<body>.*?)^ *```\n",
    re.DOTALL | re.MULTILINE,
)
# A command at a prompt, with the lines that a backslash joins to it.
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*\n)", re.MULTILINE)
# What differs from one machine to the next: numbers and the names of back ends.
VARIABLE = re.compile(r"\b(avx512|avx2|neon|portable|scalar)\b|\d+(\.\d+)?(e[-+]?\d+)?")


@dataclasses.dataclass
class Snippet:
    place: str
    label: str
    mark: str
    code: str
    #: What the page says that it prints, if it says.
    output: str | None = None

    @property
    def skip_reason(self):
        return self.mark.removeprefix("skip: ") if self.mark.startswith("skip: ") else None


def read(page):
    text, snippets, end = (ROOT / page).read_text("utf-8"), [], 0
    for fence in FENCE.finditer(text):
        label, body = fence["label"], fence["body"]
        line = text.count("\n", 0, fence.start("label")) + 1
        assert not fence["indent"], f"{page}:{line}: a snippet must start at the margin"
        snippet = Snippet(f"{page}:{line}", label, fence["mark"] or "", body)
        if label == "console":
            snippet.code, snippet.output = "".join(COMMAND.findall(body)), COMMAND.sub("", body)
        if label == "text" and snippets and not text[end : fence.start()].strip():
            snippets[-1].output = body
        else:
            snippets.append(snippet)
        end = fence.end()
    return snippets


def matches(shown, printed):
    """Whether two outputs agree but for spacing and what is `VARIABLE`. In `shown`, `...` stands for any text."""

    def plain(text):
        return "".join(VARIABLE.sub("#", text).split())

    return bool(re.fullmatch(".*".join(re.escape(plain(part)) for part in shown.split("...")), plain(printed)))

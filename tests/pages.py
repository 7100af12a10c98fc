"""The README and the pages under docs/, read into their examples, headings and links."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass, field

from markdown_it import MarkdownIt

_SEPARATORS = {"&&", "||", ";", "|", "(", ")"}


@dataclass
class Line:
    """A line typed into a shell, with the output that the page shows after it."""

    text: str
    shown: list[str] = field(default_factory=list)

    @property
    def commands(self):
        """Each one's words, without its variables or its program's folder."""
        lexer = shlex.shlex(self.text, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        commands = [[]]
        for word in lexer:
            if word in _SEPARATORS:
                commands.append([])
            elif commands[-1]:
                commands[-1].append(word)
            elif not re.match(r"\w+=", word):
                commands[-1].append(word.rpartition("/")[2])
        return [words for words in commands if words]

    @property
    def is_unfinished(self):
        try:
            shlex.split(self.text, comments=True)
        except ValueError:  # inside quotes, or after a backslash
            return True
        return self.text.endswith(("|", "&&"))


def shell_lines(block):
    """In a `console` block the typed lines start with $, and in an `sh` block all are typed."""
    lines = []
    for text in block.content.splitlines():
        if lines and lines[-1].is_unfinished:
            before = lines[-1].text
            lines[-1].text = before[:-1] + text if before.endswith("\\") else f"{before}\n{text}"
        elif block.info == "sh" or text.startswith("$ "):
            lines.append(Line(text.removeprefix("$ ")))
        elif lines:
            lines[-1].shown.append(text)
    return lines


class Page:
    def __init__(self, path):
        self.path = path
        self._tokens = MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))
        self._inline = [child for token in self._tokens for child in token.children or ()]

    def blocks(self, *languages):
        return [each for each in self._tokens if each.type == "fence" and each.info in languages]

    @property
    def commands(self):
        lines = (line for block in self.blocks("sh", "console") for line in shell_lines(block))
        return [words for line in lines for words in line.commands]

    @property
    def spans(self):
        """The code that stands in sentences and tables."""
        return [token.content for token in self._inline if token.type == "code_inline"]

    @property
    def links(self):
        targets = (token.attrs.get("href", token.attrs.get("src")) for token in self._inline)
        return [target for target in targets if target and "://" not in target]

    @property
    def anchors(self):
        """As GitHub makes them."""
        titles = (
            self._tokens[index + 1].content.lower()
            for index, token in enumerate(self._tokens)
            if token.type == "heading_open"
        )
        counts = Counter(re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles)
        return {f"{slug}-{n}" if n else slug for slug in counts for n in range(counts[slug])}

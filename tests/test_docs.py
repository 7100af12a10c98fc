"""What the README and docs/ show is what is promised, so their examples are tests.

A page's `python`, `sh` and `console` blocks run in order, in a folder that holds `examples/`.
Made-up logits stand in for each model, except for GPT-2 where the page shows its output. An
example that needs more, such as the reader's own table or a server, is only checked for its names.
A block with no language is a program, so other text is marked `text`.
"""

import ast
import inspect
import logging
import pkgutil
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import click
import pytest
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer

import boolang
from boolang.cli import main
from boolang.common.options import RULES

from .masked.models import BERT, tiny_folder
from .models import GPT2, toy_backend
from .pages import Page, shell_lines
from .paths import EXAMPLES, ROOT

pytestmark = pytest.mark.filterwarnings("ignore::boolang.BoolangWarning")

PAGES = [Page(path) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.path.name)

MODULES = {"boolang", "pydantic", "torch", *sys.stdlib_module_names}
# They listen, download or train, or need replies that mean something.
NOT_RUN = re.compile(r"\b(serve|eval|bake|ray|gguf)\b|://|--habit\b")
READERS_FILE = re.compile(r"(?s)(?!.*examples/).*(no such file|does not exist)", re.IGNORECASE)


class NeedsMore(BaseException):
    """The example cannot run here. No `except Exception` on the way hides this."""


class Reader:
    """Someone who types a page's examples in, one after another."""

    def __init__(self, cli, gpt2):
        self._cli, self._gpt2, self._bert = cli, gpt2, tiny_folder(BERT)
        self._names = {"boolang": boolang, "input": lambda prompt="": ""}
        self._shows_output = self._is_real = False

    def load(self, name, **settings):
        if name == GPT2 and self._shows_output:
            return self._gpt2.backend
        self._is_real = False
        return toy_backend()

    def load_other(self, load, name, **settings):
        """For any kind of model but a causal one. Only BERT has a stand-in."""
        if name not in (BERT, self._bert):
            raise NeedsMore
        self._is_real = False
        return load(self._bert, **settings)

    def run(self, page):
        for block in page.blocks("python", "sh", "console"):
            steps = [block.content] if block.info == "python" else shell_lines(block)
            for step in steps:
                try:
                    (self._python if block.info == "python" else self._shell)(step)
                except NeedsMore:
                    continue

    def _python(self, code):
        imported = re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE)
        if NOT_RUN.search(code) or not MODULES.issuperset(imported):
            raise NeedsMore
        self._shows_output = False
        try:
            exec(code, self._names)
        except NameError:  # a fragment, with the reader's own objects
            raise NeedsMore from None
        except (OSError, boolang.BoolangError) as error:
            if READERS_FILE.match(str(error)):
                raise NeedsMore from None
            raise

    def _shell(self, line):
        self._shows_output = not all(re.match(r"note:|\.\.\.$|$", text) for text in line.shown)
        self._is_real = True
        match line.commands:
            case [["echo", text, ">", name]]:
                Path(name).write_text(text + "\n", encoding="utf-8")
            case [["cat", name]] if Path(name).exists():
                check_output(line.shown, Path(name).read_text(encoding="utf-8"))
            case [["cat", name]] if "..." not in line.shown and "/" not in name:
                Path(name).write_text("\n".join([*line.shown, ""]), encoding="utf-8")
            case [["echo", *typed] | ["printf", r"%s\n", *typed], ["boolang", *words]]:
                self._boolang(line, words, "\n".join([*typed, ""]))
            case [["boolang", *words]]:
                self._boolang(line, words, "")

    def _boolang(self, line, words, stdin):
        if NOT_RUN.search(line.text):
            raise NeedsMore
        words, redirection = split_at(words, ">")
        result = self._cli(*words, stdin=stdin)
        if result.exit_code and READERS_FILE.match(result.output):
            raise NeedsMore
        if result.exit_code and 'run: pip install ".[' in result.stderr:
            pytest.skip(result.stderr)
        if not any("error:" in text for text in line.shown):
            assert result.exit_code == 0, f"{line.text}\n{result.stderr}"
        if redirection:
            Path(redirection[0]).write_text(result.stdout, encoding="utf-8")
        if self._is_real:
            check_output(line.shown, result.output)


def split_at(words, mark):
    index = words.index(mark) if mark in words else len(words)
    return words[:index], words[index + 1 :]


def check_output(shown, output):
    """The page may leave lines out, write ... for a part of one, and space columns its own way."""
    lines = (" ".join(line.split()) for line in output.splitlines())
    for text in filter(None, (" ".join(line.split()) for line in shown)):
        pattern = ".*".join(map(re.escape, re.split(r" ?\[?\.\.\.\]? ?", text)))
        is_found = text == "..." or any(re.fullmatch(pattern, line) for line in lines)
        assert is_found, f"{text!r} is not in:\n{output}"


@pytest.fixture
def reader(cli, gpt2, tmp_path, monkeypatch):
    reader = Reader(cli, gpt2)
    monkeypatch.setattr(boolang.TransformersBackend, "from_pretrained", reader.load)
    monkeypatch.setattr("boolang.backends.registry.is_hub_name", lambda name: False)
    for loader in (AutoConfig, AutoTokenizer, AutoModelForMaskedLM):
        load = partial(reader.load_other, loader.from_pretrained)
        monkeypatch.setattr(loader, "from_pretrained", load)
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return reader


@each_page
def test_examples_run_and_print_what_is_shown(page, reader):
    reader.run(page)


def command_of(words):
    """The command that the words start with, in its context, and the other words."""
    context = click.Context(main, **main.context_settings)
    while isinstance(context.command, click.Group) and re.match("[a-z]", "".join(words)):
        command = context.command.get_command(context, words[0])
        assert command, f"there is no command {words[0]}"
        context, words = click.Context(command, context, **command.context_settings), words[1:]
    return context, words


@each_page
def test_commands_and_their_flags_exist(page):
    for program, *words in page.commands:
        if program == "boolang":
            context, rest = command_of(words)
            context.command.make_parser(context).parse_args(rest)
    for span in page.spans:
        words = span.split()
        if span.startswith("boolang ") or (" --" in span and main.get_command(None, words[0])):
            context, rest = command_of(words[words[0] == "boolang" :])
            parameters = context.command.get_params(context)
            flags = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
            assert set(re.findall(r"(?<!\S)--[\w-]+", " ".join(rest))) <= flags, span


@each_page
def test_programs_compile(page):
    sources = [block.content for block in page.blocks("", "boolang")]
    sources += [span for span in page.spans if re.search(r"\{.*\\[(\[].*\}", span)]
    for program, *words in page.commands:
        if program == "boolang" and "--dialect" not in words:
            sources += split_at(words, "-e")[1][:1]
    for source in sources:
        assert boolang.compile(source).loads


def named(name):
    """`vm` is always a VM."""
    return pkgutil.resolve_name(re.sub(r"^vm\.", "boolang.VM.", name))


@each_page
def test_python_names_and_keywords_exist(page):
    trees = [ast.parse(block.content) for block in page.blocks("python")]
    for span in page.spans:
        if (
            re.match(r"(boolang\.\w|vm\.\w+\()", span)
            and span not in logging.root.manager.loggerDict
        ):
            try:
                trees.append(ast.parse(span))
            except SyntaxError:  # a signature, or a path
                named(re.match(r"[\w.]*\w", span)[0])
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("boolang"):
            assert all(named(f"{node.module}.{alias.name}") for alias in node.names)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "boolang":
            named(ast.unparse(node))
        if isinstance(node, ast.Call) and re.fullmatch(
            r"(boolang|vm)\.\w+", name := ast.unparse(node.func)
        ):
            assert {each.arg for each in node.keywords if each.arg} <= keywords_of(named(name)), (
                name
            )


def keywords_of(function):
    """One that takes more passes them on as options, or to `prepare`."""
    parameters = inspect.signature(function).parameters
    takes_more = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    more = [*RULES, *inspect.signature(boolang.VM.prepare).parameters]
    return {*parameters, *(more if takes_more else ())}


@each_page
def test_links_lead_somewhere(page):
    broken = []
    for link in page.links:
        name, _, anchor = unquote(link).partition("#")
        target = page.path.parent / name if name else page.path
        if not target.exists() or (anchor and anchor not in Page(target).anchors):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize(
    ("check", "text"),
    [
        (test_examples_run_and_print_what_is_shown, "```console\n$ boolang disasm -e a\nb\n```"),
        (test_examples_run_and_print_what_is_shown, "```sh\nboolang run examples/no.bool\n```"),
        (test_examples_run_and_print_what_is_shown, "```python\nboolang.VM().generate(1)\n```"),
        (test_commands_and_their_flags_exist, "```sh\ntrue && boolang serve \\\n --prot 1\n```"),
        (test_commands_and_their_flags_exist, "`run --no-such-flag`"),
        (test_programs_compile, "```\n{a~b\n```"),
        (test_python_names_and_keywords_exist, "`boolang.nothing`"),
        (test_python_names_and_keywords_exist, "```python\nvm.generate(program, heat=1)\n```"),
        (test_links_lead_somewhere, "# One\n[two](#two)"),
    ],
)
def test_a_wrong_page_is_caught(check, text, reader, tmp_path):
    (path := tmp_path / "wrong.md").write_text(text)
    arguments = [Page(path), reader][: len(inspect.signature(check).parameters)]
    with pytest.raises((AssertionError, AttributeError, boolang.BoolangError, click.UsageError)):
        check(*arguments)

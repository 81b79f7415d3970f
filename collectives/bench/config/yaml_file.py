"""Reading settings from YAML, with errors that give file, line and cause.

Values stay text until the parser for their key reads them, so YAML's own guesses (010 is 8,
4:8 is 248, `on` is true) never apply.
"""

import difflib
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import yaml

from collectives.bench.errors import ConfigError

T = TypeVar("T")
D = TypeVar("D")
#: The nodes of each key and its value, by name.
_Entries = dict[str, tuple[yaml.Node, yaml.Node]]


class YamlSection:
    """A YAML mapping. Its parsers take text, and raise ValueError with the cause."""

    def __init__(self, path: Path, node: yaml.Node, defaults: "YamlSection | None" = None) -> None:
        self.path = path
        self._node = node
        self._own = own = self._merged_entries(node)
        self._entries: _Entries = defaults._entries | own if defaults else own

    @classmethod
    def load(cls, path: Path) -> "YamlSection":
        try:
            node = _compose(path.read_bytes())
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            raise ConfigError(_syntax_message(path, error)) from None
        except yaml.reader.ReaderError as error:
            cause = f"{error.reason} at position {error.position}"
            raise ConfigError(f"{path}: {cause}; save the file as UTF-8 text") from None
        except RecursionError:
            raise ConfigError(f"{path}: lists or mappings are nested too deeply") from None
        if node is None:
            raise ConfigError(f"{path}:1: the file is empty; it needs `collective` and `sizes`")
        return cls(path, node)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def check_keys(self, known: Collection[str], required: Collection[str] = ()) -> None:
        for name, (key, _) in self._entries.items():
            if name not in known:
                raise self._error(key, f"unknown key {name!r}; {_key_suggestion(name, known)}")
        for name in required:
            if name not in self:
                raise self._error(self._node, f"the key {name!r} is missing")

    def value(self, key: str, parse: Callable[[str], T], default: D) -> T | D:
        return self._parse(key, self.node(key), parse) if key in self else default

    def values(
        self, key: str, parse: Callable[[str], T], default: tuple[T, ...] = ()
    ) -> tuple[T, ...]:
        """Read a key that takes one value or a list."""
        if key not in self:
            return default
        return tuple(dict.fromkeys(self._parse(key, item, parse) for item in self._items(key)))

    def section(self, key: str) -> "YamlSection":
        return YamlSection(self.path, self.node(key))

    def pop_sections(self, key: str) -> list["YamlSection"]:
        """Remove a list of mappings, and return them with our other keys as their defaults."""
        items = self._items(key)
        del self._entries[key]
        return [YamlSection(self.path, item, defaults=self) for item in items]

    def node(self, key: str) -> yaml.Node:
        return self._entries[key][1]

    @contextmanager
    def blame(self, key: str) -> Iterator[None]:
        """Report a ValueError at the line of `key`, or of this section if it has no such key."""
        try:
            yield
        except ValueError as error:
            node = self._entries[key][0] if key in self else self._node
            raise self._error(node, f"{key}: {error}") from None

    def warn_of_thousands(self, key: str) -> None:
        """YAML cuts a list's 16,384 into two values, which may or may not be what was meant."""
        for left, right in pairwise(self._items(key)):
            written = f"{left.value},{right.value}"
            is_unbroken = right.end_mark.index - left.start_mark.index == len(written)
            if is_unbroken and re.fullmatch(r"\d{1,3},\d{3}\s*[A-Za-z]*", written):
                cause = (
                    f"{key}: {written} is read as two values; put a space after the comma if it "
                    f"is two, or write {written.replace(',', '')} if it is one"
                )
                warnings.warn(str(self._error(left, cause)), stacklevel=1)
                return

    def warn_of_own(self, keys: Collection[str], why: str) -> None:
        """Warn of each of `keys` that this section sets itself, though nothing reads it here."""
        for name in filter(self._own.__contains__, keys):
            cause = f"{name} is ignored here; {why}"
            warnings.warn(str(self._error(self._own[name][0], cause)), stacklevel=1)

    def _merged_entries(self, node: yaml.Node) -> _Entries:
        """A mapping's own keys win over those that `<<` brings in, and earlier over later."""
        entries: _Entries = {}
        pending, seen = [node], set()
        while pending:
            if (mapping := pending.pop()) in seen:
                continue
            seen.add(mapping)
            own = self._own_entries(mapping)
            if "<<" in own:
                _, merged = own.pop("<<")
                pending += merged.value[::-1] if isinstance(merged, yaml.SequenceNode) else [merged]
            entries |= {name: entry for name, entry in own.items() if name not in entries}
        return entries

    def _own_entries(self, node: yaml.Node) -> _Entries:
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, "expected lines of the form `key: value`")
        own: _Entries = {}
        for key, value in node.value:
            name = self._text(key, "a key")
            if name in own:
                first = own[name][0].start_mark.line + 1
                raise self._error(key, f"repeated key {name!r}, first on line {first}; keep one")
            own[name] = key, value
        return own

    def _items(self, key: str) -> list[yaml.Node]:
        node = self.node(key)
        if not isinstance(node, yaml.SequenceNode):
            return [node]
        if not node.value:
            raise self._error(node, f"{key}: the list is empty")
        return node.value

    def _parse(self, key: str, node: yaml.Node, parse: Callable[[str], T]) -> T:
        try:
            return parse(self._text(node, key))
        except ValueError as error:
            raise self._error(node, f"{key}: {error}") from None

    def _text(self, node: yaml.Node, what: str) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, f"{what}: expected one value, found a list or a mapping")
        if not node.value.strip():
            raise self._error(node, f"{what}: the value is missing")
        return node.value.strip()

    def _error(self, node: yaml.Node, cause: str) -> ConfigError:
        return ConfigError(f"{self.path}:{node.start_mark.line + 1}: {cause}")


def _compose(content: bytes) -> yaml.Node | None:
    loader = yaml.BaseLoader(content)
    try:
        return loader.get_single_node()
    except (ValueError, OverflowError):  # PyYAML hands numbers to chr and int unchecked
        problem = "found an escape or a number that is out of range"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=loader.get_mark()) from None


def _syntax_message(path: Path, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    assert mark is not None
    message = f"{path}:{mark.line + 1}: not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context}, from line {error.context_mark.line + 1})"
    snippet = mark.get_snippet() or ""
    if "<=" in snippet:
        message += '. Put groups of this form in quotes: "[2,2]<=[4]"'
    elif "escape" in (error.problem or ""):
        message += ". Put text that holds a backslash in single quotes"
    elif "```" in snippet:
        message += ". Delete the lines of Markdown's code fence"
    elif "\t" in snippet:
        message += ". YAML takes spaces here, not tabs"
    elif ":\N{NO-BREAK SPACE}" in (mark.buffer or ""):
        message += ". A colon is followed by a no-break space; type a plain one"
    return f"{message}\n{snippet}".rstrip()


def _key_suggestion(name: str, known: Collection[str]) -> str:
    if re.match(r"\d{3}", name):  # what YAML leaves of {from: 1,024}
        return "write numbers without a thousands separator"
    return _suggestion(name, known)


def _suggestion(name: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"


def choice(names: Collection[str]) -> Callable[[str], str]:
    """Make a parser for one of `names`, in any letter case and with any word separator."""

    def plain(text: str) -> str:
        return re.sub(r"[-_\s]", "", unicodedata.normalize("NFKC", text).lower())

    by_plain = {plain(name): name for name in names}

    def parse(text: str) -> str:
        if plain(text) not in by_plain:
            raise ValueError(f"unknown value {text!r}; {_suggestion(text, names)}")
        return by_plain[plain(text)]

    return parse


def integer(least: int, multiple_of: int = 1) -> Callable[[str], int]:
    """Make a parser for a whole number of at least `least`."""

    def parse(text: str) -> int:
        if not re.fullmatch(r"\+?\d+(_\d+)*(\.0)?", text) or int(text.split(".")[0]) < least:
            raise ValueError(f"expected a whole number of at least {least}, found {text!r}")
        if (number := int(text.split(".")[0])) % multiple_of:
            raise ValueError(f"expected a multiple of {multiple_of}, found {number}")
        return number

    return parse


def boolean(text: str) -> bool:
    yes, no = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
    if text.lower() not in yes + no:
        raise ValueError(f"expected true or false, found {text!r}")
    return text.lower() in yes

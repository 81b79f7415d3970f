"""A cursor over HLO text that knows its comments, strings and brackets."""

import re

from collectives.programs.hlo.syntax import COMMENT, MAX_NESTING, STRING, HloError, error_at

# A quote or a /* that is never closed matches by itself, which ends the one pass.
_COMMENT_OR_STRING = re.compile(rf"{STRING}|{COMMENT}|\"|'|/\*")
_BRACKET_OR_STRING = re.compile(rf"{STRING}|[(){{}}\[\]]")
_SPACE = re.compile(r"\s*+")
_CLOSERS = {"(": ")", "{": "}", "[": "]"}


def cut_off(line: int, what: str) -> HloError:
    return error_at(line, f"the text ends before {what}: it is cut off; pass the whole dump")


def _without_comments(text: str) -> str:
    """Line numbers stay as they were."""
    #: A string that spans lines is legal, but it is the likeliest to have lost its quote.
    suspects: list[int] = []

    def kept(match: re.Match[str]) -> str:
        if match[0] in ('"', "'", "/*"):
            at = suspects[0] if suspects and match[0] != "/*" else match.start()
            closer = "*/" if match[0] == "/*" else text[at]
            raise cut_off(text.count("\n", 0, at) + 1, f"the {closer} that is due from this line")
        if match[0][0] == "/":
            return "\n" * match[0].count("\n") or " "
        if not suspects and "\n" in match[0]:
            suspects.append(match.start())
        return match[0]

    return _COMMENT_OR_STRING.sub(kept, text)


class Scanner:
    """Its position is never on white space."""

    def __init__(self, text: str) -> None:
        self.text = _without_comments(text)
        self._line, self._counted_to = 1, 0
        self._move_to(0)

    def line(self) -> int:
        self._line += self.text.count("\n", self._counted_to, self.position)
        self._counted_to = self.position
        return self._line

    def cut_off(self, what: str) -> HloError:
        return cut_off(self.text.rstrip().count("\n") + 1, what)

    def expected(self, what: str) -> HloError:
        rest = self.text[self.position :].strip()
        if "\n}" not in rest and not rest.endswith("}"):
            return self.cut_off(what)
        found = rest[:60].splitlines()[0]
        return error_at(self.line(), f"expected {what}, but found {found!r}; pass XLA's own text")

    def too_deep(self) -> HloError:
        return error_at(self.line(), f"brackets nest deeper than {MAX_NESTING} levels")

    def at(self, prefix: str | tuple[str, ...]) -> bool:
        return self.text.startswith(prefix, self.position)

    def at_end(self) -> bool:
        return self.position == len(self.text)

    def skip(self, prefix: str) -> bool:
        """Move past `prefix`, if it is here."""
        if found := self.at(prefix):
            self._move_to(self.position + len(prefix))
        return found

    def require(self, prefix: str, what: str) -> None:
        if not self.skip(prefix):
            raise self.expected(what)

    def accept(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.position):
            self._move_to(match.end())
        return match

    def take(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if not (match := self.accept(pattern)):
            raise self.expected(what)
        return match

    def bracketed(self) -> str:
        """The bracket that opens here, and all up to its partner."""
        start, closers = self.position, []
        for match in _BRACKET_OR_STRING.finditer(self.text, start):
            mark = match[0]
            if mark in _CLOSERS:
                closers.append(_CLOSERS[mark])
                if len(closers) > MAX_NESTING:
                    raise self.too_deep()
            elif len(mark) == 1:
                if mark != closers[-1]:
                    raise self.expected(f"a closing {closers[-1]!r}")
                closers.pop()
                if not closers:
                    self._move_to(match.end())
                    return self.text[start : match.end()]
        raise self.cut_off(f"a closing {closers[-1]!r}")

    def _move_to(self, position: int) -> None:
        space = _SPACE.match(self.text, position)
        assert space
        self.position: int = space.end()

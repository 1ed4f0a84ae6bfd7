"""Rewrites an expression of Python's `re` so that the `regex` package gives it the same meaning.

The two agree on most syntax. This spells out the rest: `\\w`, `\\s` and `\\b` cover other
characters there, and `{e}`, `[[:x:]]` and `[a--b]` are operators. Two more changes leave the
matches as they are:

- Partial matching notices the end of the text only when it tries to read a character there. So an
  anchor that depends on what follows becomes a lookahead, and one comes after each repeated group.
- A pattern that begins with a run, as `\\w+@` does, is tried only where such a run begins. If it
  failed one character earlier it fails here too, and trying takes quadratic time on a long word.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_ESCAPE = r"\\(?:N\{[^}]*\}|x\w\w|u\w{4}|U\w{8}|0[0-7]{0,2}|[0-7]{3}|[0-9]{1,2}|.)"
_TOKEN = re.compile(
    rf"""(?P<ignored> \(\?\#(?:\\.|[^)])*\) | \(\?[a-z]+\) )  # global flags are in `pattern.flags`
       | (?P<reference> \(\?P=\w+\) | \\(?![0-7]{{3}})[1-9][0-9]? )
       | (?P<group> \( (?: \?P<\w+> | \?(?P<on>[a-z]*)-?(?P<off>[a-z]*): | (?!\?) ) )
       | (?P<special_group> \(\? (?: <?[=!] | > | \(\w+\) ) )
       | (?P<repeat> (?: [*+?] | \{{(?!\}})[0-9]*,?[0-9]*\}} ) [?+]? )
       | (?P<set> \[\^?+ \]?+ (?:\\.|[^]])* \] )
       | (?P<anchor> [$^] | \\[AbBzZ] )
       | (?P<character> {_ESCAPE} | . )""",
    re.VERBOSE | re.DOTALL,
)
_BLANK = re.compile(r"(?:[ \t\n\r\f\v]|#.*)*")
_SET_ITEM = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_UNBOUNDED = re.compile(r"[*+]|\{[0-9]*,\}")
_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
_CLASSES = {
    # letter: (in Unicode, in ASCII)
    "w": (r"\p{L}\p{N}_", "a-zA-Z0-9_"),
    "s": (r"\s\x1c-\x1f", r" \t-\r"),
    "d": (r"\d", "0-9"),
}
_END = "(?!(?s:.))"
_PEEK = "(?=(?s:.)?)"


class _Piece(NamedTuple):
    text: str
    leading: str
    """The text to use if a match begins with this piece."""
    is_character: bool = False


def translate(pattern: re.Pattern[str]) -> str:
    """The source for `regex.V1`, with the pattern's flags in it."""
    reader = _Reader(pattern.pattern)
    whole = reader.branches({letter for letter, flag in _FLAGS.items() if pattern.flags & flag})
    # A reference repeats the run that was matched, so where that run begins does matter.
    return f"(?:{whole.text if reader.has_references else whole.leading})"


class _Reader:
    """Reads a source that `re` has compiled, and so need not check it."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._at = 0
        self.has_references = False

    def branches(self, flags: set[str]) -> _Piece:
        """The alternatives up to the end of the present group."""
        branches: list[list[_Piece]] = [[]]
        for token in self._tokens(flags):
            if token[0] == "|":
                branches.append([])
            elif token["repeat"]:
                branches[-1].append(_repeated(branches[-1].pop(), token[0]))
            else:
                branches[-1].append(self._piece(token, flags))
        return _Piece(
            "|".join("".join(piece.text for piece in branch) for branch in branches),
            "|".join(
                "".join(piece.text if at else piece.leading for at, piece in enumerate(branch))
                for branch in branches
            ),
        )

    def _tokens(self, flags: set[str]) -> Iterator[re.Match[str]]:
        while True:
            if "x" in flags and (blank := _BLANK.match(self._source, self._at)):
                self._at = blank.end()
            if not (token := _TOKEN.match(self._source, self._at)):
                return
            self._at = token.end()
            if token[0] == ")":
                return
            if not token["ignored"]:
                yield token

    def _piece(self, token: re.Match[str], flags: set[str]) -> _Piece:
        text = token[0]
        if token["group"]:
            on, off = token["on"] or "", token["off"] or ""
            inner = self.branches({*flags, *on} - {*off, "a" if "u" in on else ""})
            opening = text if token["on"] is None else "(?:"
            return _Piece(f"{opening}{inner.text})", f"{opening}{inner.leading})")
        if token["special_group"]:
            text += self.branches(flags).text + ")"
        elif token["anchor"]:
            text = _anchor(text, flags)
        elif token["reference"]:
            self.has_references = True
            text = _cased(text, flags)
        else:
            text = _character(text, flags)
            return _Piece(text, text, is_character=True)
        return _Piece(text, text)


def _repeated(piece: _Piece, repeat: str) -> _Piece:
    is_group = not piece.is_character or piece.text.startswith("(?:")
    ending = repeat + _PEEK if is_group else repeat
    text = piece.text + ending
    if piece.is_character and _UNBOUNDED.match(repeat):
        return _Piece(text, rf"(?:\G|(?<!{piece.text})){text}")
    return _Piece(text, piece.leading + ending if repeat == "?" else text)


def _anchor(anchor: str, flags: set[str]) -> str:
    word = _literal(r"\w", flags)
    return {
        r"\b": f"(?(?<={word})(?!{word})|(?={word}))",
        r"\B": f"(?(?<={word})(?={word})|(?!{word}))",
        "^": r"(?<![^\n])" if "m" in flags else r"\A",
        "$": r"(?![^\n])" if "m" in flags else rf"(?=\n?{_END})",
        r"\A": r"\A",
    }.get(anchor, _END)


def _character(text: str, flags: set[str]) -> str:
    """One character: a dot, a set, a class or a literal."""
    if text == ".":
        return "(?s:.)" if "s" in flags else "."
    opening, members = "[", _literal(text, flags)
    if text.startswith("["):
        opening = "[^" if text.startswith("[^") else "["
        members = "".join(
            _literal(first, flags) + (last and "-" + _literal(last, flags))
            for first, last in _SET_ITEM.findall(text[len(opening) : -1])
        )
    if "i" in flags and bool(re.fullmatch(text, "i", re.IGNORECASE)) == (opening == "["):
        members += "iI"  # in `regex`, each of these stands for only one of the Turkish forms
    return _cased(f"{opening}{members}]", flags)


def _literal(text: str, flags: set[str]) -> str:
    """A character or an escape, in a form that is right both inside a set and outside."""
    if len(text) == 1:
        return re.escape(text)
    if members := _CLASSES.get(text[1].lower()):
        return f"[{'^' * text[1].isupper()}{members['a' in flags]}]"
    return text


def _cased(text: str, flags: set[str]) -> str:
    if "i" not in flags:
        return text
    folded = f"(?i-f:{text})"
    return rf"(?:(?=\p{{ASCII}}){folded}|(?=\P{{ASCII}}){text})" if "a" in flags else folded

"""Makes others' text fit to keep or show: no secrets, and nothing that a terminal would obey.

Rules:

- Mask a text before cutting it short, since half a URL no longer looks like one.
- Where it is unclear how far a secret goes, mask too much.
- The time is linear. A pattern that may scan far either cannot fail, or starts once in each run.
"""

import re
from collections.abc import Iterable

MASK = "***"

# `re` compiles these at their first use, which keeps the import short.

# Control characters but the tab, and those that break a line or reverse the text after them.
UNSAFE = r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"

_URL = r"""(?xi)
    (?P<web> (?:http|ws)s? :// [\w.-]+ : \d+ [/?\#] )  # a port, so any later @ is in the path
  | :// (?P<sign_in>
        (?: [^\s/:@]* : (?!\d+\b) [^\n@]{0,100} [^\s@] (?=@[\w\[])  # a password with spaces
          | [^\s/:@\[]* : [^\s@]*
          | [^\s/:@?\#]+ (?=@)
        )
        (?: @ (?: (?!://) \S )* )?
    )
"""
_WITHOUT_SCHEME = r"""(?x)
    (?<![\w.%-]) ([\w.%-]+ :) (?!//) [^\s'",]{1,100} (?= @ [\w.-]{1,253} (?: :\d+\b | [/(] ) )
"""
_SETTING = r"""(?xi)
    (?P<name>
        (?: pass(?:word|wd|phrase) | pwd | secret | token | (?:api|access|account|secret)[-_]?key
          | signature | \bsig | \bpass
        ) (?: [ ]*=[ ]* | \\?['"] : [ ]* (?=b?\\?['"]|\d) )
      | password: [ ]*
      | authorization \\?['"]? [:=] [ ]* b?\\?['"]? (?:bearer|basic|token) [ ]+
    )
    (?: (?P<opening> b? (?P<quote>\\?['"]) ) (?P<quoted> (?: (?!(?P=quote)) (?:\\.|.) )* )
      | (?P<brace> \{ ) (?P<braced> (?: [^}\n] | \}\} )* )
      | (?P<bare> [^;=\s]{1,50} [ ] [^;=\n]{1,50} (?=;)  # with spaces, as ODBC allows
          | (?: (?![&;](?:[\w-]{1,40}|user[ ]id)=) (?:\\.|\S) )+
        )
    )
"""
_CLOSING = "'\")]},"


def masked(text: str, known: Iterable[str] = ()) -> str:
    """Without the passwords and tokens of URLs and settings, and without the `known` secrets."""
    for secret in known:
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", MASK, text)
    if "@" in text:
        text = re.sub(_WITHOUT_SCHEME, rf"\1{MASK}", re.sub(_URL, _mask_sign_in, text))
    return re.sub(_SETTING, _mask_setting, text)


def secret_settings(text: str) -> list[str]:
    """The values that `masked` hides in settings such as `password=...`."""
    return [m["quoted"] or m["braced"] or m["bare"] or "" for m in re.finditer(_SETTING, text)]


def printable(text: str) -> str:
    return re.sub(UNSAFE, lambda match: match[0].encode("unicode_escape").decode(), text)


def _mask_sign_in(match: re.Match[str]) -> str:
    sign_in, at, server = (match["sign_in"] or "").rpartition("@")
    if not at:
        return match[0]
    user, _, password = sign_in.partition(":")
    shown = f"{user}:" if password and "@" not in user else ""  # a name alone may be a token
    return f"://{shown}{MASK}@{server}"


def _mask_setting(match: re.Match[str]) -> str:
    bare = match["bare"] or ""
    closing = bare[len(bare.rstrip(_CLOSING)) :]
    return f"{match['name']}{match['opening'] or match['brace'] or ''}{MASK}{closing}"

r"""Finding a backslash that was read as an escape: in double quotes, "\boxed" is a backspace and then "oxed"."""

import re

# For each control character: the letter of its escape, and its name.
_CONTROLS = {
    "\a": ("a", "bell"),
    "\b": ("b", "backspace"),
    "\x1b": ("e", "escape"),
    "\f": ("f", "form feed"),
    "\n": ("n", "newline"),
    "\r": ("r", "carriage return"),
    "\t": ("t", "tab"),
    "\v": ("v", "vertical tab"),
    "\u2028": ("L", "line separator"),
    "\u2029": ("P", "paragraph separator"),
}

# Real text holds all of these characters: form feeds in PDFs, backspaces in terminal logs, tabs in code and tables.
# So in data, only the rest of a LaTeX command that is no word by itself gives the mistake away.
_IN_DATA = r"""
      \a (?: lpha | pprox | ngle ) (?![A-Za-z])
    | \x08 (?: oxed | egin | eta | inom | igl | igr | oldsymbol | mod | ar(?=\{) ) (?![A-Za-z])
    | \f (?: rac | orall | box ) (?![A-Za-z])
    | \v (?: arepsilon | arphi | dots | ec(?=\{) ) (?![A-Za-z])
    | \r (?: ho(?![A-Za-z]) | ight(?=[)\]|\\]|arrow) | angle(?=[$\\]) | floor | ceil )
    | \t (?<![\n\t]\t) (?: ext(?:bf|it|rm|tt)?(?=\{) | imes | heta | frac | ilde(?=\{) | riangle ) (?![A-Za-z])
    | \n (?: (?<=[ ]\n) (?: eq | otin ) (?=[ ]) | (?<=\$\n) abla )
"""

# A setting is typed by hand, so there the rare characters are always a mistake. Tabs and newlines are often meant:
# they count only before the rest of a command, and before a short one only in the middle of a line.
_IN_SETTINGS = r"""
    | [\a\x08] [A-Za-z]*
    | [\x1b\f\r\v\u2028\u2029] [A-Za-z]+
    | \t (?: ext(?:bf|it|rm|tt)? | imes | heta | frac | ilde | riangle | herefore ) (?![A-Za-z])
    | \n (?: abla | ewline | otin ) (?![A-Za-z])
    | \t (?: (?<=[ $({=]\t) | (?<=^\t) ) (?: au | an | anh | o | op ) (?![A-Za-z])
    | \n (?: (?<=[ ({=]\n) | (?<=^\n) | (?<=(?<!\$)\$\n) ) (?: u | eq | e(?![.)]) ) (?![A-Za-z])
    | \n (?: u(?=[$}]) | eq(?=[ ]?\d) )
"""

IN_DATA = re.compile(_IN_DATA, re.VERBOSE)
IN_SETTINGS = re.compile(_IN_DATA + _IN_SETTINGS, re.VERBOSE)


def describe(match: re.Match[str]) -> str:
    """What a match of one of the two patterns is, and what was meant."""
    control = match[0][0]
    rest = match[0][1:20]
    letter, name = _CONTROLS[control]
    return f"a control character ({name}, U+{ord(control):04X}) where \\{letter}{rest} seems to be meant"

"""Which option a response picks.

A response is searched for mentions of options, by letter or by text. Mentions that are joined, as in "B or C", form a
phrase. The words next to a phrase tell whether it is stated as the answer, rejected, or only talked about. Each
pattern looks at a few characters beside a phrase, so the time is linear in the response.
"""

import re
import string
from dataclasses import dataclass

from lightrft_like.answers import marked_answer
from lightrft_like.rewards.matching import quantities
from lightrft_like.rewards.matching.text import CJK, bare, comparable, plain, standard_number

_WINDOW = 60  # characters beside a phrase that are looked at
_MARKUP = re.compile(r"[$*`\"]|\\[()\[\]]")
_LETTER_ALONE = re.compile(r"[(\[]?([A-Za-z])[)\]]?:?")
_LABEL = re.compile(r"\(?[A-Z][).:]")
_LABEL_AND_TEXT = re.compile(r"[(\[]?([A-Za-z])(?:[)\].:,]+ ?| - | )(.+)")
_LETTER = r"(?P<letter>[A-Z](?![A-Za-z0-9'#^_]|-[A-Za-z]{2}|\.[A-Za-z]\.| ?[=<>])|(?<=\()[a-z](?=\)))"
_LOWER_CASE_LETTER = re.compile(r"((?:answer|option|choice)(?: is:?|:)? )([a-z])(?=\)|\.?$)", re.I | re.MULTILINE)
# "A woman" and "I think" name no option, but "A because" does.
_ARTICLE = re.compile(r"[AI] (?!(?:because|since|as|is|was|or|and|nor|but|which|seems|fits|would be)\b)[a-z]")

# The patterns named _BEFORE and _AFTER are matched against the text on that side of a phrase.
_FILLER = r"(?:[\s:=(\[-]|\b(?:the|an?|option|choice|letter|clearly|definitely|probably|likely|most|therefore)\b|选项)*"
_STATED_BEFORE = re.compile(
    r"(?:\banswer(?: to (?:the|this|your) question| here)?(?: is| would be| should be| must be)?"
    r"|\b(?:correct|right|best|final|my) (?:option|choice|one)(?: is| would be)?"
    r"|\b(?:choose|select|pick|go with|going with)"
    rf"|(?:答案|正确的?选项|正确的|答え|正解|정답)(?:应该|应当|应)?[是为為は은]?|[选選][择擇]?|答){_FILLER}\Z",
    re.IGNORECASE,
)
_SUPPOSED_BEFORE = re.compile(r"\b(?:if|suppose|might|may)\b(?: \w+){0,5} \(?\Z", re.IGNORECASE)
_STATED_AFTER = re.compile(
    r"[)\]]? ?(?:is (?:the )?(?:correct|right|best|answer)\b|(?:选项|项)?是?(?:正确|对的))", re.IGNORECASE
)
_REJECTED_BEFORE = re.compile(
    r"(?:\b(?:not|cannot|never|neither|nor|except|than|instead of|rules? out|eliminate|exclude|reject)|n't"
    r"|\b(?:wrong|incorrect)(?= answer is)"
    r"|不是|不选择?|不可能是|并非|排除)"
    r"(?: (?:be|think|believe|say|that|it|it's|is|the|correct|right|answer|choose|pick|select)\b)*"
    r"(?:[ (\[]|\b(?:the|an?|option|choice)\b|选项)*\Z",
    re.IGNORECASE,
)
_REJECTED_AFTER = re.compile(
    r"[)\]]?(?:\?|[ :,-]*(?:which )?(?:(?:is|are|seems|was|would be) (?:also |both |all |clearly )?)?"
    r"(?:wrong|incorrect|ruled out|eliminated)\b"
    r"| (?:(?:is|are)(?: not|n't)|is false|cannot|can't|does not|doesn't|can be (?:ruled out|eliminated))"
    r"| ?(?:选项|项)?[是都均]?(?:错|不对|不正确|不符))",
    re.IGNORECASE,
)
# Without one of these, a lone capital may be anything, as in "vitamin C".
_LETTER_BEFORE = re.compile(
    r"(?:\b(?:options?|choices?|is|be|it's|so|thus|therefore|hence|either|think|say)[,:]? |[(\[]|选项 ?|[是为] ?|\n)\Z",
    re.IGNORECASE,
)
# These two are matched against the text between two mentions: "B or C", and "B, C" or "B and C".
_EITHER = re.compile(
    r"[\s,.()\[\]]*(?:/|\b(?:or|nor|maybe|perhaps|possibly|(?:but|although|though) it (?:could|might))\b|或者?|还是)"
    r"(?:[ ,(\[]|\b(?:maybe|perhaps|possibly|else|also|it|is|could|might|be|the|an?|option|choice)\b)*",
    re.IGNORECASE,
)
_ALSO = re.compile(r"[ ,:()\[\]-]*(?:(?:and|&|和)[ (\[]*)?(?:(?:option|choice) \(?)?", re.IGNORECASE)
_NEW_CLAUSE = re.compile(rf"[)\]]?(?: (?!or\b|and\b)[a-z]|(?![或和])[{CJK}])")
_SECOND_THOUGHT = re.compile(r"\b(?:wait|actually|no,)|等等|不对", re.IGNORECASE)


@dataclass
class _Phrase:
    options: dict[str, int]  # by text, since an option may be listed twice
    start: int
    end: int
    stated: bool  # as the answer: "the answer is B", or "B is correct"
    by_letter: bool  # as opposed to by the option's text
    certain: bool  # that it is about an option at all
    rejected: bool = False  # "not B", or "B is wrong"


def letters_for(options: list[str]) -> str:
    return string.ascii_uppercase[: len(options) or None]


def option_with_text(text: str, options: list[str]) -> int | None:
    """The option that reads the same: exactly, else but for case, else as a number."""
    if text in options:
        return options.index(text)
    wanted = comparable(text).replace(" ", "")
    matches = [option for option in options if comparable(option).replace(" ", "") == wanted]
    if not matches:
        matches = [option for option in options if quantities.same_number(option, text)]
    return options.index(matches[0]) if len(set(matches)) == 1 else None


def option_in(conclusion: str, options: list[str]) -> int | None:
    """The option that a response's conclusion commits to."""
    marked = marked_answer(conclusion)
    if marked is None:
        return picked_option(conclusion, options)
    if (picked := picked_option(marked, options)) is not None:
        return picked
    if not marked or "</answer>" in conclusion:  # the mark was cut off, or its tags say that it is the answer
        return None
    if any(phrase.certain for phrase in _phrases(_prose(marked), options)):  # it hedges, or rejects an option
        return None
    # The box holds a step of the solution, such as a formula, so the answer may be stated outside it.
    text = _prose(conclusion)
    return _only(_last_stated(text, _phrases(text, options)))


def picked_option(text: str, options: list[str], whole: bool = False) -> int | None:
    """None if the text names no option, or several. With `whole`, it must do little else than name one."""
    if not text.strip():
        return None
    if (alone := _option_alone(bare(text), options)) is not None:
        return alone
    text = _prose(text)
    phrases = _phrases(text, options)
    if stated := _last_stated(text, phrases):
        return _only(stated)
    if whole:
        return None
    lines = text.split("\n")
    candidates = [phrase for phrase in phrases if phrase.certain and not phrase.rejected]
    if _LETTER_ALONE.fullmatch(bare(lines[-1])) and not _starts_with_label(lines[-2:-1], alone=True):
        # An explanation, and then the answer on a line of its own.
        return _only([phrase for phrase in candidates if phrase.end > len(text) - len(lines[-1])])
    if _option_alone(bare(lines[0]), options) is not None and not _starts_with_label(lines[1:2]):
        return _only(candidates[:1])  # the answer, and then an explanation
    # An explanation often uses the other options' words, so letters count before texts.
    return _only([phrase for phrase in candidates if phrase.by_letter] or candidates)


def _starts_with_label(lines: list[str], alone: bool = False) -> bool:
    """Whether a neighbouring line makes this one part of a list of options."""
    return any(_LETTER_ALONE.fullmatch(bare(line)) or (not alone and _LABEL.match(line)) for line in lines)


def _option_alone(text: str, options: list[str]) -> int | None:
    """The option, if the text is nothing but its letter, its text, or both."""
    letters = letters_for(options)
    letter = _LETTER_ALONE.fullmatch(text)
    if letter and letter[1].upper() in letters and not (text.islower() and text in options):
        return letters.index(letter[1].upper())
    if (index := option_with_text(text, options)) is not None:
        return index
    labelled = _LABEL_AND_TEXT.fullmatch(text)
    if labelled and options and labelled[1].upper() in letters:
        index = letters.index(labelled[1].upper())
        if comparable(labelled[2]) == comparable(options[index]):
            return index
    return None


def _prose(text: str) -> str:
    text = _MARKUP.sub("", plain(text))
    return _LOWER_CASE_LETTER.sub(lambda match: match[1] + match[2].upper(), text)


def _only(phrases: list[_Phrase]) -> int | None:
    """The option that they name, if they all name the same one."""
    named = {text: index for phrase in phrases for text, index in phrase.options.items()}
    return next(iter(named.values())) if len(named) == 1 else None


def _last_stated(text: str, phrases: list[_Phrase]) -> list[_Phrase]:
    """The last phrase that is stated as the answer, unless the response then takes it back."""
    stated = [phrase for phrase in phrases if phrase.stated and not phrase.rejected]
    if not stated:
        return []
    last = stated[-1]
    if doubt := _SECOND_THOUGHT.search(text, last.end):
        later = [phrase for phrase in phrases if phrase.start >= doubt.start()]
        if any(phrase.rejected and phrase.options == last.options for phrase in later):
            last.rejected = True
            return []
        revised = [phrase for phrase in later if phrase.by_letter and phrase.certain and not phrase.rejected]
        return revised or [last]
    return [last]


def _phrases(text: str, options: list[str]) -> list[_Phrase]:
    phrases: list[_Phrase] = []
    for index, start, end, by_letter in _mentions(text, options):
        option = options[index] if options else letters_for(options)[index]
        if phrases and _continues(phrases[-1], text, option, start, end):
            phrases[-1].options.setdefault(option, index)
            phrases[-1].end = end
            phrases[-1].certain |= not by_letter
            continue
        before = text[max(0, start - _WINDOW) : start]
        stated = bool(_STATED_BEFORE.search(before)) and not _SUPPOSED_BEFORE.search(before)
        certain = stated or not by_letter or start == 0 or text.startswith(")", end)
        certain = certain or bool(_LETTER_BEFORE.search(before))
        rejected = bool(_REJECTED_BEFORE.search(before))
        phrases.append(_Phrase({option: index}, start, end, stated, by_letter, certain, rejected))
    for phrase in phrases:
        after = text[phrase.end : phrase.end + _WINDOW]
        phrase.rejected |= bool(_REJECTED_AFTER.match(after))
        phrase.stated |= bool(_STATED_AFTER.match(after))
    return phrases


def _continues(phrase: _Phrase, text: str, option: str, start: int, end: int) -> bool:
    """Whether the mention of `option` from `start` to `end` belongs to the phrase before it."""
    if start - phrase.end > _WINDOW:
        return False
    gap = text[phrase.end : start]
    if _EITHER.fullmatch(gap):
        return True
    if option in phrase.options:
        return bool(_ALSO.fullmatch(gap.replace(".", "")))  # a label and its text, as in "B. green"
    if phrase.rejected and "," in gap:
        return False  # "not A, B"
    if phrase.stated and _NEW_CLAUSE.match(text, end):
        return False  # "the answer is B, and C is too dark"
    return bool(_ALSO.fullmatch(gap))


def _pattern_for(option: str) -> str:
    """A number may be written with trailing zeros, which the options have lost."""
    if re.fullmatch(r"-?[0-9.]+", option):
        return re.escape(option) + ("0*" if "." in option else r"(?:\.0+)?")
    return re.escape(option)


def _mentions(text: str, options: list[str]) -> list[tuple[int, int, int, bool]]:
    """For each mention: the option's index, the start and the end, and whether it is a letter."""
    letters = letters_for(options)
    spellings = [_MARKUP.sub("", option).strip() for option in options]
    # The longest first, so that "dark red" is not read as "red". A text that is one letter is read as a letter.
    texts = sorted({s for s in spellings if s and not _LETTER_ALONE.fullmatch(s)}, key=len, reverse=True)
    by_text = rf"(?<![0-9][.,/])(?<![{{^-])(?i:{'|'.join(map(_pattern_for, texts))})(?![A-Za-z0-9#]|[.,/][0-9])"
    pattern = rf"(?<![A-Za-z0-9\\'_^])(?:{by_text}|{_LETTER})" if texts else rf"(?<![A-Za-z0-9\\'_^]){_LETTER}"
    folded = [spelling.casefold() for spelling in spellings]
    mentions: list[tuple[int, int, int, bool]] = []
    for match in re.finditer(pattern, text):
        mentioned = standard_number(match[0])
        if not match["letter"]:
            if mentioned in spellings:
                mentions.append((spellings.index(mentioned), *match.span(), False))
            elif mentioned.casefold() in folded:
                mentions.append((folded.index(mentioned.casefold()), *match.span(), False))
        elif _ARTICLE.match(text, match.start()):
            continue
        elif options and mentions and match.start() - mentions[-1][2] <= 2 and mentioned == options[mentions[-1][0]]:
            continue  # the D in "(C) D", where the options are musical notes
        elif mentioned.upper() in letters:
            mentions.append((letters.index(mentioned.upper()), *match.span(), True))
        elif mentioned in options:
            mentions.append((options.index(mentioned), *match.span(), True))
    return mentions

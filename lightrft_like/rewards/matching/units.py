"""The units that can be told apart and converted. Any other word after a number is only a label."""

import re
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

from lightrft_like.rewards.matching.text import CJK

_PREFIXES = {"n nano": -9, "μ micro": -6, "m milli": -3, "c centi": -2, "k kilo": 3, "M mega": 6, "G giga": 9}
# Each unit's symbol, and then its names.
_METRIC = (
    "m meter metre 米", "g gram 克", "s second sec 秒", "L liter litre l 升", "Hz hertz", "J joule", "N newton",
    "W watt", "V volt", "A ampere amp", "Pa pascal", "eV electronvolt", "mol mole", "Ω ohm", "K kelvin",
)  # fmt: skip
# Spellings, the unit that they are a multiple of, and the factor.
_OTHERS = (
    ("min minute 分钟", "s", "60"),
    ("h hr hour 小时", "s", "3600"),
    ("day 天", "s", "86400"),
    ("week 周", "s", "604800"),
    ("month 个月", "month", "1"),
    ("yr year 年", "month", "12"),
    ("in inch inches", "m", "0.0254"),
    ("ft foot feet", "m", "0.3048"),
    ("yd yard", "m", "0.9144"),
    ("mi mile", "m", "1609.344"),
    ("毫米", "m", "0.001"),
    ("厘米", "m", "0.01"),
    ("dm 分米", "m", "0.1"),
    ("千米 公里", "m", "1000"),
    ("千克 公斤", "g", "1000"),
    ("lb pound", "g", "453.59237"),
    ("oz ounce", "g", "28.349523125"),
    ("ml 毫升", "L", "0.001"),
    ("MB megabyte", "MB", "1"),
    ("GB gigabyte", "GB", "1"),  # not converted, since that may be by 1000 or by 1024
    ("°C celsius", "°C", "1"),
    ("°F fahrenheit", "°F", "1"),
    ("dollar USD 美元", "dollar", "1"),
    ("cent", "dollar", "0.01"),
    ("yuan RMB 元", "yuan", "1"),
    ("euro EUR", "euro", "1"),
    ("GBP", "GBP", "1"),  # "pound" is taken by the weight
)
# A currency sign becomes one of these codes. With each: what its words are worth in it.
_CURRENCIES = {
    "USD": {"usd": "1", "dollar": "1", "美元": "1", "cent": "0.01", "penny": "0.01", "pennie": "0.01"},
    "EUR": {"eur": "1", "euro": "1", "cent": "0.01"},
    "GBP": {"gbp": "1", "pound": "1", "pence": "0.01", "penny": "0.01", "pennie": "0.01"},
}
_MONEY_WORDS = {"yuan", "rmb", "元"}.union(*_CURRENCIES.values())
_POWER_WORDS = {"square": 2, "sq": 2, "平方": 2, "cubic": 3, "立方": 3}
_TOKEN = re.compile(rf"\^\{{?(?P<power>-?[1-4])\}}?|/|平方|立方|°[CF]|[A-Za-zμΩ]+|[{CJK}]+")


class Measure(NamedTuple):
    dimensions: dict[str, int]  # the power of each base unit, such as {"m": 1, "s": -1}
    size: Fraction  # in those base units


def _table() -> dict[str, tuple[str, Fraction]]:
    """For each spelling: its base unit, and its size in that."""
    table: dict[str, tuple[str, Fraction]] = {}
    for spellings in _METRIC:
        symbol, *names = spellings.split()
        table |= dict.fromkeys([symbol, *names], (symbol, Fraction(1)))
        for prefixes, exponent in _PREFIXES.items():
            short, long = prefixes.split()
            prefixed = [short + symbol, *(long + name for name in names)]
            table |= dict.fromkeys(prefixed, (symbol, Fraction(10) ** exponent))
    for spellings, base, factor in _OTHERS:
        table |= dict.fromkeys(spellings.split(), (base, Fraction(factor)))
    return table


_UNITS = _table()


def _look_up(word: str) -> tuple[str, Fraction] | None:
    if len(word) <= 2:
        return _UNITS.get(word)  # case matters in a symbol: mW is not MW
    return _UNITS.get(word) or _UNITS.get(word.lower()) or _UNITS.get(word.lower().removesuffix("s"))


def measure(unit: str) -> Measure | None:
    """The dimensions and size of a unit such as km/h or "square feet". None if any of its words is unknown."""
    factors: list[tuple[str, Fraction, int]] = []  # each with its base unit, its size and its power
    sign = 1  # of the powers, which is -1 after "/" or "per"
    next_power = 1  # set by a word such as "square"
    for token in _TOKEN.finditer(unit.replace("mph", "mi/h").replace("kph", "km/h")):
        if token[0] in ("/", "per"):
            sign = -1
        elif token[0] in _POWER_WORDS:
            next_power = _POWER_WORDS[token[0]]
        elif (token["power"] or token[0] == "squared") and factors:
            base, size, power = factors[-1]
            # The power is bounded, or a chain of exponents could make the size huge.
            factors[-1] = base, size, max(-4, min(4, power * int(token["power"] or 2)))
        elif known := _look_up(token[0]):
            factors.append((*known, sign * next_power))
            next_power = 1
        else:
            return None
    dimensions: Counter[str] = Counter()
    total = Fraction(1)
    for base, size, power in factors:
        dimensions[base] += power
        total *= size**power
    return Measure(dict(dimensions), total) if factors else None


def conversion(source: str, target: str) -> Fraction | None:
    """The factor that turns a number of `source` into one of `target`. None if they measure different things."""
    if not source or not target:
        return Fraction(1)  # the question usually names the unit
    if target in _CURRENCIES:
        return _worth_in(target, source)
    if source in _CURRENCIES:
        worth = _worth_in(source, target)
        return None if worth is None else 1 / worth
    source_measure, target_measure = measure(source), measure(target)
    if source_measure and target_measure:
        if source_measure.dimensions != target_measure.dimensions:
            return None
        return source_measure.size / target_measure.size
    # Labels agree if one only adds words, as "paper clips" does to "clips".
    shorter, longer = sorted((_words(source), _words(target)), key=len)
    return Fraction(1) if shorter <= longer else None


def _worth_in(currency: str, unit: str) -> Fraction | None:
    """Only a unit of money can disagree with a currency sign: $5 may well be "5 per hour", but it is not "5 cents"."""
    word = re.split(r"[ /]", unit)[0].lower().removesuffix("s")
    if word in _CURRENCIES[currency]:
        return Fraction(_CURRENCIES[currency][word])
    return None if word in _MONEY_WORDS else Fraction(1)


def _words(unit: str) -> set[object]:
    tokens = (token[0] for token in _TOKEN.finditer(unit.replace(".", "")))
    return {_look_up(token) or token.lower().removesuffix("s") for token in tokens}

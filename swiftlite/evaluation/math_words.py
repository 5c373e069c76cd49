"""What the letters after a number may be: a unit, a word of mathematics, or else a product of variables."""

import string

FUNCTIONS = {"sin", "cos", "tan", "cot", "sec", "csc", "arcsin", "arccos", "arctan", "log", "ln", "exp", "sqrt", "abs"}
GREEK_LETTERS = {
    *("alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta", "kappa", "lambda", "mu", "nu", "xi"),
    *("pi", "rho", "sigma", "tau", "phi", "chi", "psi", "omega"),
}
_MULTIPLES = ("dozen", "hundred", "thousand", "million", "billion", "trillion")
# "3 dozen" is not 3.
CHANGE_THE_NUMBER = {
    *(multiple + ending for multiple in _MULTIPLES for ending in ("", "s", "ths")),
    *("halves", "thirds", "fourths", "fifths", "sixths", "sevenths", "eighths", "ninths", "tenths", "twelfths"),
    *("squared", "cubed", "factorial"),
}
NOT_UNITS = CHANGE_THE_NUMBER | GREEK_LETTERS | (FUNCTIONS - {"sec"}) | {"infinity", "and", "or", "plus", "minus"}

# Units even with no space before them, as in 3cm.
_SYMBOLS = {
    *("mm", "cm", "km", "in", "ft", "yd", "mi", "kg", "lb", "lbs", "oz", "ml", "gal", "sq", "cc"),
    *("sec", "min", "hr", "hrs", "yr", "yrs", "am", "pm", "mph", "kph", "kmh", "kmph", "rpm", "deg", "rad"),
    *("hz", "khz", "kw", "kwh", "kj", "kb", "mb", "gb", "kgs", "kms"),
}
# Units only after a space, since 3mg may be a weight on a slope.
_SHORT_WORDS = {
    *("mg", "ms", "m/s", "usd", "eur", "yen", "ton", "cup", "day", "per", "for", "old", "new", "red", "big"),
    *("man", "men", "boy", "kid", "cat", "dog", "cow", "egg", "bag", "box", "can", "car", "bus", "pen", "pie", "toy"),
}


def is_unit(word: str, *, after_space: bool) -> bool:
    """What is counted is a unit too, as in "18 eggs". Up to three letters are variables unless they are listed."""
    word = word.lower()
    if word in NOT_UNITS or word == "percent":  # which math-verify reads
        return False
    if not after_space:
        return word in _SYMBOLS
    return word in _SYMBOLS | _SHORT_WORDS or (len(word) > 3 and word not in string.ascii_lowercase)  # unlike abcd

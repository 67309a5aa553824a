"""How the benchmarks state a figure."""

from statistics import median


def spread(values, form):
    low, middle, high = (format(pick(values), form) for pick in (min, median, max))
    return f"{middle} ({low} to {high})"

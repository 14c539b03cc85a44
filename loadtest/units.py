"""Formats numbers for reports."""


def seconds(value: float | None) -> str:
    """Formats a duration to three digits, in milliseconds if it is under a second."""
    if value is None:
        return "-"
    if value < 0.9995:
        return f"{1000 * value:.3g} ms"
    return f"{value:.3g} s" if value < 100 else f"{value:,.0f} s"


def rate(per_s: float) -> str:
    """Formats a rate to three digits, or as a whole number from 100 up."""
    return f"{per_s:.3g}" if per_s < 100 else f"{per_s:,.0f}"


def length(tokens: int) -> str:
    """Names the length of an evaluation's prompts, where 0 stands for the user's own."""
    return f"{tokens:,} tokens" if tokens else "your prompts"

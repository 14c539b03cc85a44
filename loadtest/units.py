"""Numbers as reports show them."""


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    if value < 0.9995:
        return f"{1000 * value:.3g} ms"
    return f"{value:.3g} s" if value < 100 else f"{value:,.0f} s"


def rate(per_s: float) -> str:
    return f"{per_s:.3g}" if per_s < 100 else f"{per_s:,.0f}"


def length(tokens: int) -> str:
    """Names the length of an evaluation's prompts, where 0 stands for the user's own."""
    return f"{tokens:,} tokens" if tokens else "your prompts"

"""Describes what pydantic found wrong, in one line."""

from pydantic import ValidationError


def describe_problem(error: ValidationError) -> str:
    """Returns the first problem, as "field: message"."""
    problem = error.errors(include_input=False)[0]
    field = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    message = problem["msg"].removeprefix("Value error, ")
    return f"{field}: {message[0].lower()}{message[1:]}" if field else message

"""Defines what a job in a sandbox may use."""

from dataclasses import dataclass

from shoal.services.infra.errors import InvalidRequestError

MIB = 2**20


@dataclass(frozen=True)
class SandboxBudget:
    """A job's limits on CPU time and memory, and the words with which it is refused past them."""

    cpu_s: float  # not wall time, so that a busy machine refuses nothing that an idle one takes
    memory_bytes: int
    work: str  # begins the refusal with the field, as in "regex: compiling it"
    advice: str  # ends the refusal with what the client can do

    def refusal(self) -> InvalidRequestError:
        return InvalidRequestError(
            f"{self.work} takes more than its budget of {round(self.cpu_s, 1):g} s of processor "
            f"time and {self.memory_bytes // MIB} MiB of memory; {self.advice}"
        )

"""Has `shoal loadtest` and guidellm take turns on one server, and compares what they report.

Both commands must be on PATH. Run it with the server's URL and the name of its model.
"""

import json
import subprocess
import tempfile
from argparse import ArgumentParser
from pathlib import Path
from statistics import median

_PROMPT_TOKENS, _OUTPUT_TOKENS = 256, 32
_REQUESTS_EACH_STREAM = 6
_MEASURES = "first token, s", "between tokens, s", "whole request, s", "requests a second"


def run_shoal(url: str, model: str, streams: int, folder: Path) -> list[float]:
    """Runs `shoal loadtest`, and returns the mean of each measure."""
    trace, result = folder / "trace.csv", folder / "ours.json"
    rows = f"{_PROMPT_TOKENS},{_OUTPUT_TOKENS}\n" * streams * _REQUESTS_EACH_STREAM
    trace.write_text(f"prompt_tokens,output_tokens\n{rows}")
    flags = {"url": url, "model": model, "trace": trace, "concurrency": streams, "json": result}
    _run(["shoal", "loadtest"], flags | {"ttft-target-s": 60, "tbt-target-s": 60})
    summary = json.loads(result.read_text())["summary"]
    means = [summary[name]["mean"] for name in ("ttft_s", "tbt_s", "total_s")]
    return [*means, summary["throughput"]]


def run_guidellm(url: str, model: str, streams: int, folder: Path, seed: int) -> list[float]:
    """Runs guidellm, and returns the mean of each measure.

    Each round needs a seed of its own, or its prompts would be cached.
    """
    result = folder / "theirs.json"
    lengths = f"prompt_tokens={_PROMPT_TOKENS},output_tokens={_OUTPUT_TOKENS}"
    flags = {
        "backend": f"kind=openai_http,target={url},model={model},request_format=/v1/completions",
        "profile": f"kind=concurrent,streams={streams}",
        "constraint": f"kind=max_requests,count={streams * _REQUESTS_EACH_STREAM}",
        "data": f"kind=synthetic_text,{lengths}",
        "seed": f"kind=static,value={seed}",
        "output": f"kind=json,path={result}",
    }
    _run(["guidellm", "run", "--disable-console"], flags)
    metrics = json.loads(result.read_text())["benchmarks"][0]["metrics"]
    units = {
        "time_to_first_token_ms": 1000,
        "inter_token_latency_ms": 1000,
        "request_latency": 1,
        "requests_per_second": 1,
    }
    return [metrics[name]["successful"]["mean"] / unit for name, unit in units.items()]


def _run(command: list[str], flags: dict[str, object]) -> None:
    given = [f"--{name}={value}" for name, value in flags.items()]
    subprocess.run([*command, *given], check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        load = arguments.url, arguments.model, arguments.streams, Path(folder)
        rounds = [(run_shoal(*load), run_guidellm(*load, seed)) for seed in range(arguments.rounds)]
    for index, name in enumerate(_MEASURES):
        ratios = [shoal[index] / guidellm[index] for shoal, guidellm in rounds]
        print(
            f"{name:18} ours {median(shoal[index] for shoal, _ in rounds):.4f}  against guidellm "
            f"{median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        )


if __name__ == "__main__":
    main()

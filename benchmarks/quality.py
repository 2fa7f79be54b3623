"""Perplexity on a text, and how often the likeliest token is the first server's."""

import json
import math
import urllib.request
from pathlib import Path
from statistics import fmean

import typer


def post(url: str, route: str, **body: object) -> dict:
    request = urllib.request.Request(f"http://{url}/{route}", json.dumps(body).encode())
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def score(url: str, windows: list[list[int]]) -> tuple[list[float], list[str]]:
    """Of each window's tokens but its first: the logprob, and the likeliest in its place."""
    logprobs, likeliest = [], []
    for window in windows:
        answer = post(url, "v1/completions", prompt=window, max_tokens=1, echo=True, logprobs=1)
        found = answer["choices"][0]["logprobs"]
        logprobs += found["token_logprobs"][1:-1]
        likeliest += [max(rivals, key=rivals.get) for rivals in found["top_logprobs"][1:-1]]
    return logprobs, likeliest


def main(text: Path, urls: list[str], window: int = 2048) -> None:
    """The text's lines are joined, and it is scored in windows that do not overlap."""
    tokens = post(urls[0], "tokenize", prompt=" ".join(text.read_text().split()))["tokens"]
    windows = [tokens[at : at + window] for at in range(0, len(tokens) - window + 1, window)]
    scores = [score(url, windows) for url in urls]
    perplexities = [math.exp(-fmean(logprobs)) for logprobs, _ in scores]
    for url, perplexity, (_, likeliest) in zip(urls, perplexities, scores, strict=True):
        agreement = fmean(map(str.__eq__, likeliest, scores[0][1]))
        print(
            f"{url}: {len(likeliest):,} tokens, perplexity {perplexity:.3f} "
            f"({perplexity / perplexities[0] - 1:+.2%}), same likeliest token {agreement:.1%}"
        )


if __name__ == "__main__":
    typer.run(main)

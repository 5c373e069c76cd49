"""Datasets and result files."""

import json
from pathlib import Path

SUMS = [{"question": f"What is {n} + {n}?", "answer": str(2 * n), "id": n} for n in range(6)]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(path, content):
    """Text, bytes, or rows as JSON Lines."""
    content = jsonl(content) if isinstance(content, list) else content
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def records(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns

"""Measure a retrieval index of 100,000 demos: lookup time, memory, and recall against an exact scan.

The encoder is a table of clustered random vectors of the default encoder's size, so encoding costs almost nothing.

python -m benchmarks.retrieval_scale
"""

import json
import time
import tracemalloc

import dspy
import numpy as np

from dspy_hbbops.teleprompt.candidates.retrieval_index import build_nearest_neighbor_program
from dspy_hbbops.teleprompt.demo_retriever import get_retriever

DEMO_COUNT = 100_000
QUERY_COUNT = 100
DIMENSION = 384
CLUSTER_COUNT = 1_000
NEIGHBOR_COUNT = 8


def main() -> None:
    rng = np.random.default_rng(0)
    row_count = DEMO_COUNT + QUERY_COUNT
    table = rng.standard_normal((CLUSTER_COUNT, DIMENSION), np.float32)[rng.integers(CLUSTER_COUNT, size=row_count)]
    table += rng.standard_normal(table.shape, np.float32)
    texts = [f"A customer's question of ordinary length, with number {row}" for row in range(row_count)]
    rows_by_text = {text: row for row, text in enumerate(texts)}
    examples = [dspy.Example(text=text, label="yes") for text in texts[:DEMO_COUNT]]

    def encode_texts(batch: list[str]) -> np.ndarray:
        return table[[rows_by_text.get(text, 0) for text in batch]]

    tracemalloc.start()
    program = build_nearest_neighbor_program(dspy.Predict("text -> label"), examples, NEIGHBOR_COUNT, encode_texts)
    index_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    retriever = get_retriever(program)
    start_time = time.process_time()
    results = [retriever({"text": text}) for text in texts[DEMO_COUNT:]]
    lookup_seconds = (time.process_time() - start_time) / QUERY_COUNT

    similarities = table[DEMO_COUNT:] @ retriever.index.build_search().vectors.T
    exact_rows = np.argsort(-similarities)[:, :NEIGHBOR_COUNT]
    hits = [
        rows_by_text[demo["text"]] in rows for demos, rows in zip(results, exact_rows, strict=True) for demo in demos
    ]
    measurements = {
        "demos": DEMO_COUNT,
        "lookup_cpu_ms": round(1000 * lookup_seconds, 1),
        "index_mb": round(index_bytes / 1e6),
        "peak_mb": round(peak_bytes / 1e6),
        "recall": float(np.mean(hits)),
    }
    print(json.dumps(measurements))


if __name__ == "__main__":
    main()

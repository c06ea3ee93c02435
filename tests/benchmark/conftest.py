import itertools
import json

import numpy as np
import pytest


@pytest.fixture
def table_directory(tmp_path):
    """A 3 x 8 grid and a pool of 12, in the layout of tables recorded elsewhere: no version, and scores as text."""
    rng = np.random.default_rng(0)
    directory = tmp_path / "synthetic"
    directory.mkdir()
    pairs = list(itertools.product(range(3), range(8)))
    demo_sets = [[{"input": str(index), "output": "x"}] for index in range(8)]
    for name, listed_pairs in (("grid", pairs), ("pool", pairs[::2])):
        prompts = []
        for instruction_index, demo_set_index in listed_pairs:
            scores = rng.binomial(1, 0.3 + instruction_index / 10 + demo_set_index / 30, 120)
            indices = {"instruction": instruction_index, "demo_set": demo_set_index}
            prompts.append({**indices, "scores": "".join(map(str, scores))})
        table = {"name": name, "instructions": ["a", "b", "c"], "demo_sets": demo_sets, "prompts": prompts}
        (directory / f"{name}.json").write_text(json.dumps(table))
    return directory

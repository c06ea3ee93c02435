#!/bin/sh
# Optimize on a CSV file, with no Python file. The tickets are model-written. Run it in this directory.
dspy-hbbops run --signature "text -> category" --data tickets.csv --model local/HuggingFaceTB/SmolLM2-135M-Instruct \
    --max-tokens 32 --max-metric-calls 60

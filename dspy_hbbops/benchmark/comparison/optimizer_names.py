"""The names of the optimizers in a comparison. They are stored in journals and used in file names."""

ORIGINAL = "original"
HBBOPS = "HbBoPs"
MIPRO = "MIPROv2"
GEPA = "GEPA"
PARALLEL_GEPA = "GEPA-parallel"
LABELED_FEW_SHOT = "LabeledFewShot"
NEAREST_NEIGHBORS = "NearestNeighbors"

# The order of a comparison's table.
ALL_NAMES = (ORIGINAL, HBBOPS, MIPRO, GEPA, PARALLEL_GEPA, LABELED_FEW_SHOT, NEAREST_NEIGHBORS)

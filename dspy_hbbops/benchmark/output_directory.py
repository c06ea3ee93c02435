"""Creating the directories that commands write to."""

from pathlib import Path

OWNER_ONLY_MODE = 0o700


def create_output_directory(directory: Path) -> None:
    """Create `directory` for its owner only, because results hold the user's data. An existing one keeps its mode."""
    directory.mkdir(mode=OWNER_ONLY_MODE, parents=True, exist_ok=True)

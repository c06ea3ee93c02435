"""The journal, its typed metadata, migrations and fingerprints."""
